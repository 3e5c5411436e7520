#pragma once

#include <memory>

#include "bootstrap/lingering.h"
#include "bootstrap/settings.h"
#include "coordinator/client.h"
#include "coordinator/standby.h"
#include "store/server.h"

namespace rankwise::bootstrap {

/// A rank's connection to a job that has formed.
struct JobConnection {
  net::Endpoint master;
  /// It is set if this process hosts the store, which its jobs on one port share.
  std::shared_ptr<store::Server> server;
  coordinator::ClientPtr coordinator;
  std::shared_ptr<Fd> discovery_fd{};  ///< It follows the coordinator when that moves.
  std::unique_ptr<DeferredLinger> deferred_linger{};  ///< It is set for an independent group.

  /// Call it before each attempt to join at `store`, once `master` is set.
  coordinator::StandbyOptions prepare(const net::Endpoint& store, const net::Key& key,
                                      std::string key_name,
                                      std::optional<coordinator::BeaconAddress> beacon);
  /// Says goodbye. The last user of a hosted store then keeps it up, for at most `linger`.
  void leave(Seconds linger);
};

/// Finds or hosts the job's store, and waits there for all ranks.
JobConnection rendezvous(const Settings& settings);

/// Gives a job of one rank a coordinator, so that newcomers can find it. The settings must have an
/// address and a port.
JobConnection host_job_alone(const Settings& settings);

}  // namespace rankwise::bootstrap
