#include "base/ticks.h"

#include <algorithm>
#include <array>

#include "base/deadline.h"

namespace rankwise {
namespace {

struct Reading {
  std::uint64_t before = ticks();
  Clock::time_point steady = Clock::now();
  std::chrono::system_clock::time_point wall = std::chrono::system_clock::now();
  std::uint64_t after = ticks();
};

/// Takes the quickest of a few readings, since the thread may be descheduled within one.
Reading read_clocks() noexcept {
  const std::array<Reading, 3> readings{};
  return std::ranges::min(readings, {}, [](const Reading& one) { return one.after - one.before; });
}

const Reading kLoaded = read_clocks();

}  // namespace

TickScale::TickScale() {
  const Reading reading = read_clocks();
  now_ = reading.after;
  wall_ = reading.wall;
  tick_ = Seconds(reading.steady - kLoaded.steady) / static_cast<double>(now_ - kLoaded.after);
}

}  // namespace rankwise
