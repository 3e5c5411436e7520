#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/deadline.h"

namespace rankwise {

/// What a waiter does before it sleeps.
enum class WaitMode : std::uint8_t {
  Spin,   ///< It has a core of its own, so it spins for microseconds and then yields.
  Yield,  ///< The awaited thread may need this core, so it only yields.
  /// Cores are idle, but a quota limits their use. Yielding would return at once and use that up,
  /// so it spins for about as long as it takes to fall asleep.
  Sleep,
};

/// Lets threads sleep until a condition may have changed. Zeroed memory is a valid EventCount, and
/// it works between processes.
///
/// notify() has no fence, to keep the fast path fast. It can therefore miss a waiter that announces
/// itself while the notifier's store is still in flight, so a waiter's first sleep is short.
class EventCount {
 public:
  /// Call it after making a waiter's condition true. It makes no system call unless a thread
  /// sleeps.
  void notify() {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (sleepers_.load(std::memory_order_relaxed) != 0) wake_all();
  }

  /// Waits until `ready()`. Before each sleep it calls `stalled()`, which may throw. No sleep lasts
  /// past `wake_by`.
  template <class Ready, class Stalled>
  void wait(WaitMode mode, Ready ready, Stalled stalled,
            const Deadline& wake_by = Deadline::never()) {
    for (int spins = mode == WaitMode::Yield ? 0 : kSpins; spins > 0; --spins) {
      if (ready()) return;
      relax();
    }
    for (const auto end = Clock::now() + kYieldTime;
         mode != WaitMode::Sleep && Clock::now() < end;) {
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
