#pragma once

#include <memory>
#include <string>

#include "transports/interface/transport.h"

namespace rankwise::init {

/// Loads the module "gloo" or "ucx", which lies beside the library, and starts it on a local IP
/// address. Throws Error if it cannot.
std::shared_ptr<transports::Transport> start_transport(const std::string& name,
                                                       const std::string& address);

}  // namespace rankwise::init
