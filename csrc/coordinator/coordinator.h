#pragma once

#include <list>
#include <unordered_map>

#include "coordinator/job_state.h"
#include "coordinator/admission.h"

namespace rankwise::coordinator {

/// Which client is which rank of which job, on the server. One store can serve any number of jobs,
/// together or in turn; one forms at a time.
class Registry {
 public:
  /// With `rank_0_hosts`, only this process may be rank 0, and `host` is its card.
  Registry(net::Loop& loop, bool rank_0_hosts, JoinRequest host);

  void join(net::Peer& peer, std::uint32_t id, const JoinRequest& card);
  void note_exit(const ExitReport& exit) { lobby_.note_exit(exit); }
  void attend(net::Peer& peer, std::uint32_t id, BarrierRequest attendance);
  void muster(net::Peer& peer, std::uint32_t id, const MembershipRequest& muster);
  void call_roll(net::Peer& peer, std::uint32_t id, Query query, const std::string& group);
  /// For a rank, its job. For another client, all jobs, and the one that is forming.
  std::vector<JobSnapshot> census(net::Peer& peer) const;
  /// A roll call for any client. Nobody answers if the job is over.
  void survey(net::Peer& peer, std::uint32_t id, std::uint64_t job, Query query);
  std::vector<Process> identify(net::Peer& peer, const std::vector<int>& ranks) const;
  void relay(net::Peer& peer, Notice notification);
  void cancel(net::Peer& peer, std::uint32_t id);
  void forget(net::Peer& peer, const net::CloseInfo& close_info);

  bool is_joining(net::Peer& peer) const { return lobby_.holds(peer); }
  bool in_use() const { return !jobs_.empty() || lobby_.expects_latecomers(); }

 private:
  struct Seat {
    std::list<Job>::iterator job;
    int rank;
  };

  const Seat& seat_of(net::Peer& peer) const;
  void refuse_other_job(const net::Peer& peer, const JoinRequest& card) const;
  void refuse_intruder(const net::Peer& peer, const JoinRequest& card) const;
  void start_job(const std::vector<Admission::Guest>& guests);

  net::Loop& loop_;
  bool rank_0_hosts_;
  JoinRequest host_;
  Process self_ = Process::self();
  Admission lobby_;
  std::list<Job> jobs_;
  std::uint64_t started_ = 0;
  std::unordered_map<net::Peer*, Seat> seats_;
};

}  // namespace rankwise::coordinator
