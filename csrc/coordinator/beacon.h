#pragma once

#include "coordinator/protocol.h"
#include "net/server.h"

namespace rankwise::coordinator {

/// The reply to Topic::Locate.
struct Location {
  net::Endpoint coordinator;       ///< A loopback address means the beacon's host.
  std::string key_name;            ///< The coordinator's key is derived from this.
  std::string job;                 ///< As in JoinRequest.
  Process origin;                  ///< As in Rosters.
  bool on_all_interfaces = false;  ///< As in StandbyOptions.
  RANKWISE_FIELDS(coordinator, key_name, job, origin, on_all_interfaces)
};

/// Where the beacons of the jobs with one name and one MASTER_PORT listen. That port itself cannot
/// serve: torch.distributed may need it, and so may another job whose master is on this host.
struct BeaconAddress {
  net::Key key;
  std::vector<int> ports;  ///< A beacon takes the first that is free.

  /// `name` is empty for the library's own jobs.
  static BeaconAddress of(std::string_view secret, std::string_view name, int master_port);
};

/// Tells newcomers where a job's coordinator is. One rank on each host has one, on its loop.
class Beacon final : private net::Service {
 public:
  /// Returns null if no port is free.
  static std::unique_ptr<Beacon> open(net::Loop& loop, const std::string& host,
                                      const BeaconAddress& address, Location location);

 private:
  Beacon(net::Loop& loop, Fd listener, const net::Key& key, Location location);

  void arrived(net::Peer& /*peer*/) override {}
  void request(net::Peer& peer, std::uint32_t id, std::string_view payload) override;
  void cancel(net::Peer& /*peer*/, std::uint32_t /*id*/) override {}
  void notification(net::Peer& /*peer*/, std::string_view /*payload*/) override {}
  void gone(net::Peer& /*peer*/, const net::CloseInfo& /*close_info*/) override {}

  Location location_;
  net::Server server_;
};

}  // namespace rankwise::coordinator
