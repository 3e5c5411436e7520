#include "base/process.h"

#include <fmt/core.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <random>
#include <unordered_set>

#include "rankwise/error.h"

namespace rankwise {
namespace {

class ForkWatch {
 public:
  /// Never destroyed: descriptors may close during exit.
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
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] { get().in_child(); });
  }

  void in_child() {
    Origin::note_fork();
    for (const int fd : open_) ::close(fd);
    open_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::unordered_set<int> open_;
};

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

Origin::Origin() : generation_(forks_) { ForkWatch::get(); }

void Origin::refuse(const char* what) {
  throw Error(fmt::format(
      "this {} belongs to the parent process, and a forked child cannot use it; make a new one",
      what));
}

Fd::Fd(int fd) : fd_(fd) {
  if (fd_ >= 0) ForkWatch::get().add(fd_);
}

Fd::~Fd() {
  // In a forked child it is closed already, and the number may belong to something else by now.
  if (fd_ < 0 || origin_.forked()) return;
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
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace rankwise
