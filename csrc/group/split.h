// How some of a group's ranks make a group of their own.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/runtime.h"

namespace rankwise::group {

class GroupImpl;

/// Counts the subgroups that were made of each list of ranks, so that each gets an id of its own.
struct SubgroupCounters {
  struct Counter {
    std::mutex mutex;  ///< It is held while this rank waits for the others.
    int count = 0;
  };

  std::mutex mutex;  ///< It guards the map.
  std::map<std::string, Counter> by_id;
};

/// These do what the methods of Group with the same names describe. The first two return null for a
/// rank that gets no group.
std::shared_ptr<GroupImpl> split(GroupImpl& parent, std::optional<std::int64_t> color,
                                 std::int64_t key);
std::shared_ptr<GroupImpl> new_group(GroupImpl& parent, const std::vector<int>& ranks);
std::shared_ptr<GroupImpl> subgroup(GroupImpl& parent, const std::vector<int>& ranks,
                                    Seconds timeout);

}  // namespace rankwise::group
