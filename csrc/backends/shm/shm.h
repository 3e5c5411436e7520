#pragma once

#include <memory>

#include "backends/interface/backend.h"

namespace rankwise::backends::shm {

/// Collective, among ranks of one host. `oversubscribed` says that the host is already known to have more
/// ranks than cores, which a subgroup could not tell from its own ranks.
std::unique_ptr<Backend> make_backend(const Setup& setup, bool oversubscribed);

}  // namespace rankwise::backends::shm
