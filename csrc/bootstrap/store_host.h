#pragma once

// The stores that this process hosts, as rank 0 of its jobs.

#include <functional>
#include <memory>
#include <string>

#include "net/socket.h"
#include "store/server.h"

namespace rankwise::bootstrap {

struct HostedStore {
  std::shared_ptr<store::Server> server;
  net::Endpoint own;  ///< Where this host reaches it.
};

/// Returns the store on that endpoint, which jobs on one port share. It has no server if something
/// else has the port. `request` is this process's request to join, and `loop` gives a new store's
/// loop.
HostedStore host_store(const net::Endpoint& endpoint, const net::Key& key,
                       const coordinator::JoinRequest& request,
                       const std::function<std::shared_ptr<net::Loop>()>& loop);

bool hosts_store(int port);

}  // namespace rankwise::bootstrap
