#pragma once

#include <memory>

#include "backends/interface/backend.h"

namespace rankwise::backends::shm {

/// All ranks of the host must call it. `known` is how an earlier group waits there, since a
/// subgroup could not tell from its own ranks that the host has more ranks than cores.
std::unique_ptr<Backend> make_backend(const Setup& setup, WaitMode known);

}  // namespace rankwise::backends::shm
