#pragma once

#include <memory>
#include <string>

#include "base/deadline.h"
#include "net/socket.h"
#include "rankwise/store.h"

namespace rankwise::bootstrap {

// The places where ranks meet if the caller gives no store. Each holds one value, whatever the key.

inline constexpr std::size_t kMaxAddressBytes = 4096;

/// Connects to the store of torchrun's agent. Returns null if no such store answers there.
std::unique_ptr<RendezvousStore> torchrun_store(const net::Endpoint& agent,
                                                const Deadline& deadline);

/// An abstract Unix socket, for the processes of one user on one host. It leaves nothing behind.
std::unique_ptr<RendezvousStore> unix_socket_store(const std::string& job);

}  // namespace rankwise::bootstrap
