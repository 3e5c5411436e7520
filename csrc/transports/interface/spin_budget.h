#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace rankwise::transports {

/// Decides when a waiter polls instead of sleeping. Waking a thread costs as much as a small
/// message, and an answer usually follows soon, so a waiter polls for a moment after each event. It
/// does not if another thread has lately wanted its core, because a thread that has yielded to a
/// computation is not woken by its next event.
class SpinBudget {
 public:
  using Clock = std::chrono::steady_clock;

  explicit SpinBudget(Clock::duration span) : span_(span) {}

  bool lasts(Clock::time_point now) const { return now < until_; }

  /// Returns the time.
  Clock::time_point renew() {
    const auto now = Clock::now();
    if (now >= allowed_from_) until_ = now + span_;
    return now;
  }

  void yield(Clock::time_point start) {
    using namespace std::chrono_literals;
    std::this_thread::yield();
    const auto now = Clock::now();
    if (now - start > 1ms) allowed_from_ = now + 10 * std::min<Clock::duration>(now - start, 50ms);
  }

 private:
  Clock::duration span_;
  Clock::time_point until_;
  Clock::time_point allowed_from_;
};

}  // namespace rankwise::transports
