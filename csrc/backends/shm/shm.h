#pragma once

#include <memory>

#include "backends/shm/step_barrier.h"

namespace rankwise::backends::shm {

/// Collective, among ranks of one host. `oversubscribed` says that the host is already known to
/// have more ranks than cores, which a subgroup could not tell from its own ranks.
std::unique_ptr<Backend> make_backend(const Setup& setup, bool oversubscribed);

/// What that backend's run() does.
void run_collective(StepBarrier& steps, const Collective& call);

}  // namespace rankwise::backends::shm
