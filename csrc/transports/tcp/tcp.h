#pragma once

#include <memory>
#include <string>

#include "rankwise/runtime.h"
#include "transports/interface/transport.h"

namespace rankwise::transports::tcp {

struct Options {
  std::string address;  ///< The local IP address to listen on.
  std::string secret;   ///< Every connection proves it.
  bool encrypts_arrays = true;
  /// A link that acknowledges nothing for a little longer than this counts as dead.
  Seconds heartbeat_timeout{};
};

/// Starts rankwise's own transport, which has one port and one thread. Throws Error if it cannot.
std::shared_ptr<transports::Transport> make_transport(const Options& options);

}  // namespace rankwise::transports::tcp
