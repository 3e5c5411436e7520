#pragma once

// A GPU call returns before its outcome is known. If it fails, and the program ends without ever
// being told, the process must not report success: what it has saved may be wrong.

#include <memory>

#include "group/gpu/gpu_queue.h"

namespace rankwise::group {

/// Has the queue asked for its unreported_failure() at exit. Call it once the GPU's driver is
/// loaded, so that the question comes before the driver shuts down.
void check_at_exit(std::weak_ptr<GpuQueue> queue);

/// Asks now, for a queue that is destroyed before the exit.
void note_unreported_failure(GpuQueue& queue);

}  // namespace rankwise::group
