#pragma once

#include <sched.h>

#include <span>

#include "base/event_count.h"
#include "rankwise/detail/topology.h"

namespace rankwise::backends::shm {

using detail::Locality;

/// The CPUs that a rank may use, as it tells the host's other ranks.
struct HostResources {
  cpu_set_t affinity{};
  Locality locality{};
  detail::CpuQuota quota{};         ///< Its `cpus` are 0 if there is none.
  WaitMode known = WaitMode::Spin;  ///< What an earlier group, which may be larger, has found.

  static HostResources of_this_thread(WaitMode known);
};

/// All ranks get the same answer, as they must: it decides into how many steps a call is cut.
WaitMode choose_wait_mode(std::span<const HostResources> ranks);

}  // namespace rankwise::backends::shm
