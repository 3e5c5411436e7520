#pragma once

#include "coordinator/waiting_list.h"

namespace rankwise::coordinator {

/// Decides the views of a job's groups. Only the coordinator knows which ranks are alive, and it
/// decides each view once, so all the members of a view agree on it. A rank that asks for a view
/// after it was decided is refused. No view is decided unless a quorum follows this coordinator.
class Membership {
 public:
  Membership(net::Loop& loop, const MemberTable& members, Quorum& quorum, WaitingList& waiting)
      : loop_(loop), members_(members), quorum_(quorum), waiting_(waiting) {}

  /// Rebuilds what the last coordinator knew, from the records of each rank.
  void inherit(const std::map<int, std::vector<GroupRecord>>& records);

  void request_view(int rank, std::uint32_t id, const MembershipRequest& request);
  /// The rank will not be in any later view of the group, which has those members.
  void opt_out(int rank, const std::string& group, const RankRuns& members);
  /// Takes the rank out of all groups. No round ends until end_complete_rounds() is called.
  void remove(int rank, const net::Peer& peer);
  void end_complete_rounds();
  /// Decides the views whose rounds are over, if the quorum allows it.
  void decide_due();

 private:
  struct OpenRound {
    std::vector<int> candidates;  ///< The members that it began with, in their order.
    std::size_t asked_for = 0;    ///< Their number, with those that were gone already.
    MembershipRequest::Newcomers newcomers{};
    std::optional<Failure> error;  ///< The first that a rank has brought.
    bool is_over = false;
    Seconds newcomer_timeout = Seconds::max();
    /// Newcomers could not go on after the others' deaths while an older roster may be in force. So
    /// while this runs, the view waits for all ranks to acknowledge theirs.
    std::optional<net::Timer> install_timer;
    std::optional<Round> round;
  };

  /// It is kept until all the group's ranks have opted out or gone.
  struct GroupState {
    std::set<int> remaining;
    std::uint32_t epoch = 0;
    /// The last coordinator's last view, which may not have reached all its members.
    std::optional<MembershipResult> inherited;
    std::unique_ptr<OpenRound> open;
  };

  GroupState& state_of(const std::string& group, const RankRuns& members);
  void open_round(GroupState& group, const MembershipRequest& request);
  void close_round(OpenRound& open);
  void decide(const std::string& id, GroupState& group);

  net::Loop& loop_;
  const MemberTable& members_;
  Quorum& quorum_;
  WaitingList& waiting_;
  std::map<std::string, GroupState> groups_;
};

}  // namespace rankwise::coordinator
