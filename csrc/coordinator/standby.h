#pragma once

#include "coordinator/beacon.h"
#include "coordinator/coordinator.h"
#include "coordinator/election.h"

namespace rankwise::coordinator {

/// What a rank needs to take over from the coordinator, and to be found by newcomers.
struct StandbyOptions {
  /// It listens on all interfaces if the job's store goes by a name, as that store does.
  bool on_all_interfaces = false;
  std::optional<BeaconAddress> beacon{};
  std::string key_name{};  ///< As in Location.
  /// It runs on the loop's thread, with the address of each coordinator that the rank follows.
  std::function<void(const net::Endpoint&)> follows{};
};

/// Each rank has one. It listens for as long as the rank is in the job, keeps what the rank knows
/// of the rosters, and becomes the coordinator if an Election says so. It lives on its loop's
/// thread.
class Standby final : private net::Service {
 public:
  /// `own` is the rank's request to join, with the address of `listener`.
  Standby(net::Loop& loop, Fd listener, const net::Key& key, StandbyOptions options,
          JoinRequest own, Seconds heartbeat_timeout);

  static Fd listen(const std::string& own_address, const StandbyOptions& options);

  const Rosters& rosters() const { return rosters_; }
  /// It lacks the addresses that mean nothing on this host.
  const Contacts& contacts() const { return contacts_; }
  /// Whether the rank is on the last roster that it has seen.
  bool has_vote() const;
  void update(RosterUpdate update);

  /// These say that the rank follows the coordinator at that address, or has lost it, or is out.
  void attach(const JoinRequest& own, const net::Endpoint& coordinator);
  void detach();
  void retire();

  bool is_coordinating() const { return coordinator_.in_use(); }
  Coordinator& coordinator() { return coordinator_; }
  net::Server& server() { return server_; }

 private:
  void arrived(net::Peer& /*peer*/) override {}
  void request(net::Peer& peer, std::uint32_t id, std::string_view payload) override;
  void cancel(net::Peer& peer, std::uint32_t id) override { coordinator_.cancel(peer, id); }
  void notification(net::Peer& peer, std::string_view payload) override;
  void gone(net::Peer& peer, const net::CloseInfo& close_info) override;

  void rejoin(net::Peer& peer, std::uint32_t id, Rejoin rejoin);
  void take_over(const JobStart& start);
  void update_beacon();

  net::Loop& loop_;
  StandbyOptions options_;
  JoinRequest own_;
  Rosters rosters_;
  Contacts contacts_;
  std::optional<net::Endpoint> followed_;
  bool retired_ = false;
  Coordinator coordinator_;
  Election election_;
  std::unique_ptr<Beacon> beacon_;
  net::Server server_;
};

}  // namespace rankwise::coordinator
