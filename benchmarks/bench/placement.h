#pragma once

// Pins ranks to cores, and checks the latency between those cores.

#include <sched.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <system_error>
#include <thread>

#include "core_latency.h"
#include "options.h"

namespace bench {

/// Moves the calling thread to the usable core of that number, counting round if there are fewer.
inline void pin_to_core(int number) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
    number %= CPU_COUNT(&cores);
    int core = 0;
    while (!CPU_ISSET(core, &cores) || number-- > 0) ++core;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores) == 0) return;
  }
  throw std::system_error(errno, std::generic_category(), "cannot pin to a core");
}

/// Checks that the cores are as far apart as --hop asks. Its methods are collective.
template <class Library>
class Placement {
 public:
  Placement(Library& library, const Options& options) : library_(library), range_(options.hop) {
    if (!range_ && !options.limits) return;
    if (library.rank() == 0) probe_.emplace();
    const std::uint64_t address = library.sum(probe_ ? probe_->address() : 0);
    if (library.rank() == 1) probe_.emplace(address);
  }

  bool holds() {
    if (!range_) return true;
    last_ = library_.max(probe_ ? probe_->nanoseconds() : 0.0);
    return last_ >= range_->first && last_ <= range_->second;
  }

  /// Returns whether it had to wait. Idle virtual cores are placed anew when they wake.
  bool await() {
    for (int naps = 0; naps < 6000; ++naps) {
      if (holds()) return naps > 0;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    throw std::runtime_error(
        "in two minutes the cores were never as far apart as --hop asks; now " +
        std::to_string(std::lround(last_)) + " ns");
  }

  /// Ranks 0 and 1 exchange a flag. It needs --limits.
  void exchange() {
    if (probe_) probe_->exchange();
  }

 private:
  Library& library_;
  std::optional<std::pair<int, int>> range_;
  std::optional<LatencyProbe> probe_;
  double last_ = 0;
};

}  // namespace bench
