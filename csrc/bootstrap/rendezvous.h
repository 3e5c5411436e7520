#pragma once

#include <memory>

#include "bootstrap/lingering.h"
#include "bootstrap/settings.h"
#include "coordinator/client.h"
#include "store/server.h"

namespace rankwise::bootstrap {

/// A rank's connection to a job that has formed.
struct JobConnection {
  net::Endpoint master;
  /// It is set if this process hosts the store, which its jobs on one port share.
  std::shared_ptr<store::Server> server;
  coordinator::ClientPtr coordinator;
  Fd discovery_fd{};
  std::unique_ptr<DeferredLinger> deferred_linger{};  ///< It is set for an independent group.

  /// Says goodbye. The last user of a hosted store then keeps it up, for at most `linger`.
  void leave(Seconds linger);
};

/// Finds or hosts the job's store, and waits there for all ranks.
JobConnection rendezvous(const Settings& settings);

}  // namespace rankwise::bootstrap
