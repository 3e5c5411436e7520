#pragma once

// The groups behind torch.distributed's. Not API.

#include <optional>
#include <string>
#include <vector>

#include "rankwise/group.h"

namespace rankwise::detail {

/// A group that is a job of its own, with its own coordinator, so that no failure of another group
/// and no loss of a rank outside it can harm it. Its ranks meet through GroupOptions::store.
///
/// Its coordinator can move only if it has no `world` and is not `across_launches`. Newcomers find
/// such a group by its id and GroupOptions::master_port, if that is given.
struct IndependentGroup {
  std::string id = "world";
  /// The number by which errors name each rank. If it is empty, that is the rank in this group.
  std::vector<int> global_ranks{};
  /// The group that has all of `global_ranks`, if there is one. While its coordinator lives, waits
  /// are followed from one group into another, and `rankwise status` shows this one as its part.
  std::optional<Group> world{};
  /// Whether the ranks may come from different launches. Then they compare no job ids, and do not
  /// use a token that a launcher has made.
  bool across_launches = false;

  /// Closing such a group leaves its store up in the background, for the ranks that still use it.
  RANKWISE_API Group form(const GroupOptions& options) const;
};

/// Replaces the default group, without closing the old one.
RANKWISE_API void set_default_group(const Group& group);

/// Whether this is the default group, and open. It is quicker than default_group().
RANKWISE_API bool is_default_group(const Group& group);

/// Before the process exits, waits a while for the ranks that still use those stores.
RANKWISE_API void finish_independent_groups();

}  // namespace rankwise::detail
