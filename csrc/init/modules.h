#pragma once

#include <memory>
#include <string>

#include "backends/transport/transport.h"

namespace rankwise::init {

/// Loads the Gloo module, which lies beside the library, and starts it on a local IP address.
/// Throws Error if it cannot.
std::shared_ptr<backends::transport::Transport> start_gloo(const std::string& address);

}  // namespace rankwise::init
