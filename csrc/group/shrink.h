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
  coordinator::MembershipResult last;
};

/// Does what Group::shrink describes.
std::shared_ptr<GroupImpl> shrink(GroupImpl& group, std::optional<Seconds> timeout);

}  // namespace rankwise::group
