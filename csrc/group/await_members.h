#pragma once

#include <functional>
#include <string>
#include <vector>

#include "coordinator/client.h"

namespace rankwise::group {

class GroupImpl;

/// A barrier at the coordinator for the `members` of `whole` that are about to form the group `id`.
/// A TimeoutError names those that have not come. `check` may throw to end the wait.
coordinator::Payloads barrier_among(GroupImpl& whole, const std::vector<int>& members,
                                    const std::string& id, std::string payload,
                                    const Deadline& deadline, const std::function<void()>& check);

/// Waits for the ranks of `world` that are about to form the independent group `id`, so that one
/// which has died or left is named at once. It does not matter whether `world` has failed. Without
/// its coordinator this returns, and the ranks wait for each other where they meet.
///
/// It returns a check for that meeting, which throws once one of those ranks is lost.
std::function<void()> await_members(GroupImpl& world, const std::string& id,
                                    const std::vector<int>& global_ranks, Seconds timeout);

}  // namespace rankwise::group
