#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string_view>
#include <thread>

#include "rankwise/runtime.h"

namespace rankwise {

using Clock = std::chrono::steady_clock;

/// The longest that any wait sleeps before it looks for an interrupt.
inline constexpr std::chrono::milliseconds kWaitSlice{50};

class Deadline {
 public:
  /// Times are capped at 30 years, so that infinity cannot overflow the clock.
  explicit Deadline(Seconds timeout)
      : timeout_(timeout),
        end_(Clock::now() +
             std::chrono::duration_cast<Clock::duration>(std::min(timeout, Seconds{1e9}))) {}

  /// One that never passes, and never reads the clock.
  static Deadline never() { return {}; }

  bool passed() const { return end_ != Clock::time_point::max() && Clock::now() >= end_; }
  Seconds timeout() const { return timeout_; }
  Clock::duration left() const { return std::max(end_ - Clock::now(), Clock::duration::zero()); }
  Clock::duration slice() const { return std::min<Clock::duration>(left(), kWaitSlice); }

 private:
  Deadline() = default;

  Seconds timeout_ = Seconds::max();
  Clock::time_point end_ = Clock::time_point::max();
};

/// Returns `timeout`, or throws std::invalid_argument if it is negative or not a number.
Seconds checked_timeout(Seconds timeout);

/// Runs the program's interrupt check, which may throw. Hold no lock.
void check_interrupt();

/// While one exists, this thread is in the middle of a call (running a signal handler or a
/// callback), so a wait for a group would be a wait for itself. Interrupts are not checked.
class NoInterruptScope {
 public:
  NoInterruptScope();
  ~NoInterruptScope();
  NoInterruptScope(const NoInterruptScope&) = delete;
  NoInterruptScope& operator=(const NoInterruptScope&) = delete;

  static bool active() { return anywhere_.load(std::memory_order_relaxed) > 0 && here(); }

 private:
  static bool here();

  /// On all threads. In a shared library, it is several times cheaper to read than a thread's own.
  static inline std::atomic<int> anywhere_{0};
};

/// An interruptible condition wait. Returns false if the deadline passed first.
template <class Ready>
bool wait_on(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
             const Deadline& deadline, Ready ready) {
  while (!changed.wait_for(lock, deadline.slice(), ready)) {
    if (deadline.passed()) return false;
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  return true;
}

/// Interruptible polling, for what gives no notice. Returns false if the deadline passed first.
template <class Ready>
bool poll_until(const Deadline& deadline, Ready ready) {
  Clock::duration pause = std::chrono::microseconds(200);
  while (!ready()) {
    if (deadline.passed()) return false;
    check_interrupt();
    std::this_thread::sleep_for(std::min(pause, deadline.slice()));
    pause = std::min<Clock::duration>(pause * 5 / 4, kWaitSlice);
  }
  return true;
}

/// Polling for what often takes microseconds, and has its time limit elsewhere. `stalled` runs
/// before each sleep, and may throw.
template <class Ready, class Stalled>
void spin_until(Ready ready, Stalled stalled) {
  if (ready()) return;
  for (const auto start = Clock::now(); !ready();) {
    const Clock::duration waited = Clock::now() - start;
    if (waited < std::chrono::milliseconds(1)) {
      std::this_thread::yield();
    } else {
      stalled();
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 8, kWaitSlice / 5));
    }
  }
}

}  // namespace rankwise
