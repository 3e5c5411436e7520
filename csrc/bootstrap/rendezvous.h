#pragma once

#include <memory>

#include "bootstrap/settings.h"
#include "coordinator/client.h"
#include "store/server.h"

namespace rankwise::bootstrap {

/// A rank's place in a job that has formed.
struct JobConnection {
  net::Endpoint master;
  /// Set if this process hosts the store. Its jobs on one port share it.
  std::shared_ptr<store::Server> server;
  std::shared_ptr<coordinator::CoordinatorClient> coordinator;
  Fd discovery_fd{};

  /// Says goodbye. The last user of a hosted store then keeps it up, for at most `linger`.
  void leave(Seconds linger);
};

/// Finds or hosts the job's store, and waits there for all ranks.
JobConnection rendezvous(const Settings& settings);

}  // namespace rankwise::bootstrap
