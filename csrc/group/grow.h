// How a group takes in newcomers, seen from both sides.
#pragma once

#include <memory>
#include <optional>

#include "group/job_context.h"

namespace rankwise::group {

class GroupImpl;

/// Does what Group::grow describes, but returns null if nobody was admitted.
std::shared_ptr<GroupImpl> grow(GroupImpl& group, std::optional<Seconds> timeout);

/// For a newcomer that the coordinator has just admitted: makes the group with the job's ranks.
/// Returns null if they have given up through no fault of this process, which may then try again.
std::shared_ptr<GroupImpl> enter(const std::shared_ptr<JobContext>& job,
                                 const coordinator::Admittance& admittance);

}  // namespace rankwise::group
