#pragma once

#include "coordinator/round.h"

namespace rankwise::coordinator {

/// Decides the views of a job's groups. Only the coordinator knows which ranks are alive, and it
/// decides each view once, so all the members of a view agree on it. A rank that asks for a view
/// after it was decided is refused.
class Membership {
 public:
  /// Both vectors are by rank. `peers` has null for a rank that is gone.
  Membership(net::Loop& loop, const std::vector<net::Peer*>& peers, std::vector<int> hosts)
      : loop_(loop), peers_(peers), hosts_(std::move(hosts)) {}

  void request_view(int rank, std::uint32_t id, const MembershipRequest& request);
  /// The rank will not be in any later view of the group, which was made with `size` ranks.
  void opt_out(int rank, const std::string& group, int size);
  void remove_waiters(const net::Peer& peer);
  void remove(int rank);
  void reject_all(const Failure& failure);

 private:
  /// It is kept until all the group's ranks have opted out.
  struct GroupState {
    std::set<int> opted_out;
    std::uint32_t epoch = 0;
    std::vector<int> candidates;   ///< The members that the open round began with, in their order.
    std::optional<Failure> error;  ///< The first that a rank has brought to the open round.
    std::optional<Round> round;
  };

  void open_round(GroupState& group, const MembershipRequest& request);

  void decide(GroupState& group) const;

  net::Loop& loop_;
  const std::vector<net::Peer*>& peers_;
  std::vector<int> hosts_;
  std::map<std::string, GroupState> groups_;
};

}  // namespace rankwise::coordinator
