// How the surviving ranks of a group make a new one.
//
// They ask the coordinator for a view, which says who is left. Each rank subscribes to the events
// of a group of those, and they ask for the next view. They connect that group, and ask a third
// time. They start over whenever a view has lost a member, so all return the same group, and none
// waits for a rank that has given up.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "coordinator/protocol.h"

namespace rankwise::group {

class GroupImpl;

/// What one shrink() of a group leaves for the next.
struct ShrinkProgress {
  std::mutex mutex;  ///< It is held throughout shrink().
  coordinator::View last_view;
};

/// Does what Group::shrink describes.
std::shared_ptr<GroupImpl> shrink(GroupImpl& group, std::optional<Seconds> timeout);

}  // namespace rankwise::group
