#include "backends/shm/host_resources.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace rankwise::backends::shm {

HostResources HostResources::of_this_thread(WaitMode known) {
  HostResources mine{.quota = detail::cpu_quota().value_or(detail::CpuQuota{}), .known = known};
  if (sched_getaffinity(0, sizeof mine.affinity, &mine.affinity) != 0) {
    std::memset(&mine.affinity, 0xff, sizeof mine.affinity);  // The host has more than a set holds.
  }
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mine.affinity)) cpus.push_back(cpu);
  }
  mine.locality = detail::locality_of(cpus);
  return mine;
}

WaitMode choose_wait_mode(std::span<const HostResources> ranks) {
  WaitMode mode = WaitMode::Spin;
  cpu_set_t all{};
  std::map<std::uint64_t, int> ranks_by_cgroup;
  for (const HostResources& rank : ranks) {
    CPU_OR(&all, &all, &rank.affinity);
    mode = std::max(mode, rank.known);
    if (rank.quota.cpus > 0 && ++ranks_by_cgroup[rank.quota.cgroup] > rank.quota.cpus) {
      mode = WaitMode::Sleep;
    }
  }
  // Ranks that share a core must yield it, with a quota or without.
  return CPU_COUNT(&all) < std::ssize(ranks) ? WaitMode::Yield : mode;
}

}  // namespace rankwise::backends::shm
