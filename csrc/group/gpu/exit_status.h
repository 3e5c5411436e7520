#pragma once

// A GPU call returns before its outcome is known. If it fails, and the program ends without ever
// being told, the process must not report success: what it has saved may be wrong.

#include <memory>

#include "base/failure.h"

namespace rankwise::group {

class GroupImpl;

/// Has the group asked at exit for its unreported_failure(). Call it once the GPU's driver is loaded,
/// so that the question comes before the driver shuts down.
void check_at_exit(std::weak_ptr<GroupImpl> core);

/// For a group that is destroyed before then.
void fail_exit_status(const Failure& failure);

}  // namespace rankwise::group
