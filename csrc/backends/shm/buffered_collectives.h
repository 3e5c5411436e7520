#pragma once

#include "backends/shm/step_barrier.h"

namespace rankwise::backends::shm {

/// Runs a collective on any memory. Senders copy into their slots, and receivers out of them.
void run_buffered(StepBarrier& steps, const Collective& call);

}  // namespace rankwise::backends::shm
