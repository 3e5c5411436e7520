#pragma once

#include <chrono>
#include <cstdint>

#include "rankwise/runtime.h"

namespace rankwise {

/// The processor's counter. Reading it takes a fraction of the time that reading a clock does.
inline std::uint64_t ticks() {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#else
  std::uint64_t count = 0;
  asm volatile("mrs %0, cntvct_el0" : "=r"(count));
  return count;
#endif
}

/// Turns ticks into times, counting back from its construction at the rate seen since the library
/// loaded.
class TickScale {
 public:
  TickScale();

  std::uint64_t now() const { return now_; }
  /// Returns zero if `to` is the earlier.
  Seconds between(std::uint64_t from, std::uint64_t to) const {
    return to > from ? tick_ * static_cast<double>(to - from) : Seconds{};
  }
  std::chrono::system_clock::time_point time(std::uint64_t count) const {
    return wall_ - std::chrono::duration_cast<std::chrono::nanoseconds>(between(count, now_));
  }

 private:
  std::uint64_t now_;
  std::chrono::system_clock::time_point wall_;
  Seconds tick_;
};

}  // namespace rankwise
