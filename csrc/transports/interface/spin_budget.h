#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace rankwise::transports {

/// Waking a thread costs as much as a small message, and an answer usually follows soon. So a
/// waiter polls for a moment after each event, unless it has lately found its core to be wanted:
/// a thread that yields to a computation is not woken by its next event.
class SpinBudget {
 public:
  using Clock = std::chrono::steady_clock;

  explicit SpinBudget(Clock::duration span) : span_(span) {}

  bool lasts() const { return Clock::now() < until_; }

  void renew() {
    const auto now = Clock::now();
    if (now >= allowed_from_) until_ = now + span_;
  }

  void yield() {
    using namespace std::chrono_literals;
    const auto start = Clock::now();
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
