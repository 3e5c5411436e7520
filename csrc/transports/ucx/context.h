#pragma once

#include <ucp/api/ucp.h>

#include <memory>

#include "transports/ucx/devices.h"

namespace rankwise::transports::ucx {

using Context = std::unique_ptr<ucp_context, decltype(&ucp_cleanup)>;

/// Starts UCX with our settings, where the user's UCX_* variables say nothing.
Context make_context(const Access& access);

}  // namespace rankwise::transports::ucx
