#pragma once

#include <string_view>

#include "base/process.h"
#include "net/socket.h"

namespace rankwise::diagnostics {

/// While the descriptor is open, `rankwise status` finds the job's store under /proc/PID/fd. Only
/// those who may read this process's memory can open that, and nothing outlives the process.
///
/// It is a memfd named "rankwise-store" that holds the host, the port and the token, with a line
/// break after each of the first two.
Fd make_discovery_fd(const net::Endpoint& store, std::string_view token);

}  // namespace rankwise::diagnostics
