#pragma once

#include "coordinator/membership.h"

namespace rankwise::coordinator {

/// What a coordinator starts a job from, whether the job is new or comes from another coordinator.
struct JobStart {
  Admission::Joiners ranks;
  std::optional<int> host_rank;  ///< The rank in whose process the coordinator runs, if any.
  Rosters rosters;               ///< Its list is empty for a new job.
  // The rest is only for a job that comes from another coordinator.
  std::string store_address{};
  std::map<int, std::vector<GroupRecord>> groups{};
  std::vector<int> missing{};  ///< The ranks that were members, and have not come.
};

/// The coordinator's side of one running job, with all its groups. It relays events, announces
/// deaths, and runs barriers and queries. It stores no keys, so a job leaves none behind.
class JobState {
 public:
  JobState(net::Loop& loop, std::uint64_t number, const JobStart& start);

  std::uint64_t number() const { return number_; }
  const MemberTable& members() const { return members_; }
  /// The request of one of the ranks that it started with.
  const JoinRequest& settings() const { return settings_; }
  /// The reply to those ranks, if the job is new.
  JobInfo info() const;
  JobSnapshot snapshot() const;
  /// False once this coordinator has stepped down or lost its quorum.
  bool is_running() const { return !ended_; }

  void add_newcomer(Joiner newcomer) { waiting_.add(std::move(newcomer)); }
  bool is_waiting(const net::Peer& peer) const { return waiting_.holds(peer); }

  void notification(int rank, Topic topic, Reader& in);
  void barrier(int rank, std::uint32_t id, BarrierRequest request);
  void request_view(int rank, std::uint32_t id, const MembershipRequest& request);
  /// Asks all ranks, for a client that need not be one of them.
  void query(net::Peer& client, std::uint32_t id, Query query, const std::string& group);

  /// These take any client. A rank that cancels a barrier is told the indexes that are to blame.
  void cancel(net::Peer& peer, std::uint32_t id);
  void forget(const net::Peer& peer, const net::CloseInfo& close_info);

  /// Prepares the ranks for the coordinator's goodbye, after which they choose another.
  void hand_over();
  /// Once it returns false, all that the ranks have published has been relayed.
  bool is_handing_over();

 private:
  struct OpenQuery {
    Query query{};
    std::string group;
    std::optional<Round> round;
  };

  void remove(int rank, const net::Peer& peer, const net::CloseInfo& close_info);
  void step_down();
  void end(Event::Kind tell, const Failure& failure);
  void broadcast(Event event);
  void flush();

  net::Loop& loop_;
  std::uint64_t number_;
  JoinRequest settings_;
  MemberTable members_;
  Quorum quorum_;
  WaitingList waiting_;
  Membership membership_;
  bool ended_ = false;
  std::map<std::string, Round> barriers_;
  std::map<std::uint32_t, OpenQuery> queries_;
  std::uint32_t last_query_ = 0;

  /// Events are batched for a moment, since otherwise n ranks that finish would cost n² messages.
  std::vector<Event> unsent_;
  net::Timer flush_timer_;
};

}  // namespace rankwise::coordinator
