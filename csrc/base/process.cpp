#include "base/process.h"

#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <exception>
#include <fstream>
#include <mutex>
#include <random>
#include <system_error>
#include <unordered_set>

#include "base/limits.h"
#include "rankwise/error.h"

namespace rankwise {
namespace {

class ForkWatch {
 public:
  /// It is never destroyed, because descriptors may close during exit.
  static ForkWatch& get() {
    static auto* const watch = new ForkWatch();
    return *watch;
  }

  void add(int fd) {
    const std::lock_guard lock(mutex_);
    open_.insert(fd);
  }

  void remove(int fd) {
    const std::lock_guard lock(mutex_);
    open_.erase(fd);
  }

 private:
  ForkWatch() {
    pthread_atfork([] { get().before_fork(); }, [] { get().mutex_.unlock(); },
                   [] { get().in_child(); });
  }

  void before_fork() {
    mutex_.lock();
    ForkGuard::note_child();
  }

  void in_child() {
    ForkGuard::note_fork();
    for (const int fd : open_) ::close(fd);
    open_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::unordered_set<int> open_;
};

/// Makes glibc allocate this thread's heap and thread-local data now, and returns whether there is
/// room left. glibc would otherwise do so on first use, even in a throw, and end the process if it
/// failed.
bool prepare_thread() {
  if (!has_memory(memory_headroom())) return false;
  [[maybe_unused]] thread_local volatile int touched = 0;
  touched = std::uncaught_exceptions();
  return has_memory(memory_headroom());
}

std::size_t default_stack_bytes() {
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  std::size_t bytes = 0;
  pthread_attr_getstacksize(&defaults, &bytes);
  pthread_attr_destroy(&defaults);
  return bytes;
}

[[noreturn]] void refuse_thread(bool for_memory) {
  throw Error(fmt::format("cannot start a thread: {}",
                          for_memory ? explain_errno(ENOMEM)
                                     : "there are too many; raise `ulimit -u`, or the container's "
                                       "limit on processes"));
}

std::thread start_if_room(std::function<void()> body) {
  // A std::promise would use thread-local data itself.
  enum Outcome : std::uint8_t { Starting, Running, Refused };
  std::atomic<Outcome> outcome{Starting};
  std::thread thread([&outcome, body = std::move(body)] {
    const bool has_room = prepare_thread();
    outcome = has_room ? Running : Refused;
    if (has_room) body();
  });
  while (outcome == Starting) std::this_thread::yield();
  if (outcome == Running) return thread;
  thread.join();
  refuse_thread(true);
}

}  // namespace

Process Process::self() {
  static const std::uint64_t nonce = [] {
    std::random_device random;
    return std::uniform_int_distribution<std::uint64_t>()(random);
  }();
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return {host.data(), getpid(), nonce};
}

std::string Process::describe() const { return fmt::format("{}, pid {}", host, pid); }

bool Process::is_in_debugger() const {
  if (host != self().host) return false;
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), status, '\0');
  // The state follows the program's name, which is in parentheses and may itself hold some.
  return status.compare(std::min(status.rfind(')'), status.size()), 3, ") t") == 0;
}

ForkGuard::ForkGuard() : generation_(forks_) { ForkWatch::get(); }

void ForkGuard::refuse(const char* what) {
  throw Error(fmt::format(
      "this {} belongs to the parent process, and a forked child cannot use it; make a new one",
      what));
}

Fd::Fd(int fd) : fd_(fd) {
  if (fd_ >= 0) ForkWatch::get().add(fd_);
}

Fd::~Fd() {
  // In a forked child it is closed already, and the number may belong to something else by now.
  if (fd_ < 0 || fork_guard_.forked()) return;
  forget(fd_);
  ::close(fd_);
}

void Fd::forget(int fd) { ForkWatch::get().remove(fd); }

std::thread start_thread(const char* name, std::function<void()> body) {
  // The thread inherits the mask, so there is no moment at which it could take a signal.
  struct Blocked {
    sigset_t before{};
    Blocked() {
      sigset_t all;
      sigfillset(&all);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
      pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    ~Blocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const blocked;
  auto named = [name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  };
  try {
    return memory_is_limited() ? start_if_room(std::move(named)) : std::thread(std::move(named));
  } catch (const std::system_error&) {
    // The error is the same for a stack that does not fit as for too many threads.
    refuse_thread(!has_memory(default_stack_bytes() + memory_headroom()));
  }
}

}  // namespace rankwise
