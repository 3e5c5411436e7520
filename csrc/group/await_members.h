#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rankwise/runtime.h"

namespace rankwise::group {

class GroupImpl;

/// Waits for the ranks of `world` that are about to form the independent group `id`, so that one
/// which has died or left is named at once. It does not matter whether `world` has failed. Without
/// its coordinator this returns, and the ranks wait for each other where they meet.
///
/// It returns a check for that meeting, which throws once one of those ranks is lost.
std::function<void()> await_members(GroupImpl& world, const std::string& id,
                                    const std::vector<int>& global_ranks, Seconds timeout);

}  // namespace rankwise::group
