#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/environment.h"
#include "coordinator/protocol.h"

namespace rankwise::group {

/// A group's name and members, and this rank's place among them. It never changes.
struct Identity {
  std::string id;
  int rank = 0;
  std::vector<int> global_ranks;
  std::vector<int> hosts;  ///< A number for each rank, which is equal for those that share a host.

  /// Makes the group of a view's members, one of which is `global_rank`.
  static Identity of(std::string id, const coordinator::View& view, int global_rank) {
    std::vector<int> members = view.members.expand(env::kMaxWorldSize);
    const auto rank = static_cast<int>(std::ranges::find(members, global_rank) - members.begin());
    return {std::move(id), rank, std::move(members), view.member_hosts()};
  }

  int size() const { return static_cast<int>(global_ranks.size()); }
  int global_rank() const { return global_ranks[rank]; }
  int local_rank() const {
    return static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, hosts[rank]));
  }

  /// Returns the global ranks of the group's `ranks`, ascending.
  std::vector<int> to_global(std::vector<int> ranks) const {
    for (int& each : ranks) each = global_ranks[each];
    std::ranges::sort(ranks);
    return ranks;
  }
};

}  // namespace rankwise::group
