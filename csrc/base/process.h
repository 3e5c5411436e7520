#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "base/serialize.h"

namespace rankwise {

/// Names a process to people, and tells it apart from any other.
struct Process {
  std::string host;
  int pid = 0;
  std::uint64_t nonce = 0;  ///< Containers repeat both host names and pids.

  static Process self();

  /// Returns a text such as "node-b, pid 4121".
  std::string describe() const;

  /// Whether a debugger such as gdb has stopped it. That can be seen only on this host.
  bool is_in_debugger() const;

  RANKWISE_FIELDS(host, pid, nonce)
  friend bool operator==(const Process&, const Process&) = default;
};

/// Remembers which process made it. A forked child has our objects but not our threads.
class ForkGuard {
 public:
  ForkGuard();

  bool forked() const { return generation_ != forks_.load(std::memory_order_relaxed); }

  /// Whether this process has forked since.
  bool has_children() const { return children_then_ != children_; }

  /// The fork handlers call these: in the parent before the fork, and in the new child.
  static void note_child() { ++children_; }
  static void note_fork() { ++forks_; }

  /// Throws Error in a forked child.
  void require_same_process(const char* what) const {
    if (forked()) refuse(what);
  }

 private:
  [[noreturn]] static void refuse(const char* what);

  static inline std::atomic<int> forks_{0};
  static inline std::atomic<int> children_{0};
  int generation_;
  int children_then_ = children_;
};

/// As make_shared, but a forked child leaks the object: its destructor would join missing threads.
template <class T, class... Args>
std::shared_ptr<T> make_fork_safe(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [fork_guard = ForkGuard()](T* object) {
            if (!fork_guard.forked()) delete object;
          }};
}

/// Owns a descriptor. A forked child closes its copy at once: otherwise a data loader would keep a
/// dead rank's connections open, and hide the death.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), fork_guard_(other.fork_guard_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(fork_guard_, other.fork_guard_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  /// Gives the descriptor to a new owner, which calls forget() just before closing it.
  int lend() { return std::exchange(fd_, -1); }
  static void forget(int fd);

 private:
  int fd_ = -1;
  ForkGuard fork_guard_;
};

/// Starts a thread with signals blocked. The program's handlers then run on its own threads, and a
/// write to a dead peer gives an error instead of SIGPIPE. It throws Error if a limit is in the
/// way.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace rankwise
