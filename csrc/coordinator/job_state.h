#pragma once

#include "coordinator/membership.h"

namespace rankwise::coordinator {

/// The coordinator's side of one running job, with all its groups. It relays events, announces
/// deaths, and runs barriers and queries. It stores no keys, so a job leaves none behind.
class JobState {
 public:
  /// `peers` and `hosts` are by rank, and have gaps for the numbers that are not in `members`.
  JobState(net::Loop& loop, std::uint64_t number, std::vector<int> members,
           std::vector<net::Peer*> peers, std::vector<int> hosts, bool rank_0_hosts);

  std::uint64_t number() const { return number_; }
  const std::vector<int>& members() const { return members_; }
  int size() const { return static_cast<int>(members_.size()); }
  int present() const { return present_; }
  bool is_present(int rank) const {
    return rank >= 0 && rank < std::ssize(peers_) && peers_[rank] != nullptr;
  }
  const Process& process(int rank) const { return processes_.at(rank); }
  JobSnapshot snapshot() const;

  void notification(int rank, Topic topic, Reader& in);
  void barrier(int rank, std::uint32_t id, BarrierRequest request);
  void request_view(int rank, std::uint32_t id, const MembershipRequest& request);

  /// Asks all ranks, for a client that need not be one of them.
  void query(net::Peer& client, std::uint32_t id, Query query, const std::string& group);
  void forget_queries(const net::Peer& client);

  /// The rank has stopped waiting at a barrier. Its rejection has the indexes that are to blame.
  void cancel(int rank, std::uint32_t id);
  void remove(int rank, const net::CloseInfo& close_info);

 private:
  struct OpenQuery {
    Query query{};
    std::string group;
    std::optional<Round> round;
  };

  void broadcast(Event event);
  void flush();

  net::Loop& loop_;
  std::uint64_t number_;
  bool rank_0_hosts_;
  bool host_lost_ = false;  ///< Whether the others have given up on the rank that runs this code.
  std::vector<int> members_;
  std::vector<net::Peer*> peers_;  ///< A rank that is gone has null.
  std::vector<Process> processes_;
  std::vector<bool> lost_;
  int present_;
  Membership membership_;
  std::map<std::string, Round> barriers_;
  std::map<std::uint32_t, OpenQuery> queries_;
  std::uint32_t last_query_ = 0;

  /// Events are batched for a moment, since otherwise n ranks that finish would cost n² messages.
  std::vector<Event> unsent_;
  net::Timer flush_timer_;
};

}  // namespace rankwise::coordinator
