#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/deadline.h"

namespace rankwise {

/// What waiters sleep on. All zeros is a valid EventCount, and it works between processes.
///
/// notify() has no fence, to keep it off the fast path, so it can miss a waiter that announces
/// itself while the ringer's store is still in flight. A waiter's first sleep is short for that
/// reason.
class EventCount {
 public:
  /// Call after making a waiter's condition true. No system call unless someone sleeps.
  void notify() {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (sleepers_.load(std::memory_order_relaxed) != 0) wake_all();
  }

  /// Spins for microseconds, then yields, then sleeps, until `ready()`. Before each sleep it calls
  /// `stalled()`, which may throw. `oversubscribed` skips the spinning, for when the one who is
  /// awaited may need this core. No sleep lasts past `wake_by`.
  template <class Ready, class Stalled>
  void wait(bool oversubscribed, Ready ready, Stalled stalled,
            const Deadline& wake_by = Deadline::never()) {
    for (int spins = oversubscribed ? 0 : kSpins; spins > 0; --spins) {
      if (ready()) return;
      relax();
    }
    for (const auto end = Clock::now() + kYieldTime; Clock::now() < end;) {
      if (ready()) return;
      sched_yield();
    }
    const Sleeper sleeper(*this);
    for (Clock::duration limit = kFirstSleep;; limit = kWaitSlice) {
      const std::uint32_t seen = epoch_.load();
      if (ready()) return;
      stalled();
      sleep(seen, std::min(limit, wake_by.left()));
    }
  }

 private:
  static constexpr int kSpins = 200;
  static constexpr std::chrono::microseconds kYieldTime{300};
  static constexpr std::chrono::microseconds kFirstSleep{500};

  struct Sleeper {
    EventCount& event_count;
    explicit Sleeper(EventCount& owner) : event_count(owner) { ++event_count.sleepers_; }
    ~Sleeper() { --event_count.sleepers_; }
  };

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
  }

  void wake_all();
  void sleep(std::uint32_t seen, Clock::duration limit);

  std::atomic<std::uint32_t> epoch_{0};
  std::atomic<std::uint32_t> sleepers_{0};
};

}  // namespace rankwise
