#pragma once

#include <list>

#include "coordinator/admission.h"
#include "coordinator/job_state.h"

namespace rankwise::coordinator {

/// Forms jobs, and hands each client's messages to its job. It shares the port and the thread of a
/// store's server. It can serve any number of jobs, together or in turn, but one forms at a time.
class Coordinator {
 public:
  /// With `rank_0_hosts`, only this process may be rank 0, and `host` is its request to join.
  Coordinator(net::Loop& loop, bool rank_0_hosts, JoinRequest host);

  /// These take what net::Service gets.
  void request(net::Peer& peer, std::uint32_t id, Topic topic, Reader& in);
  void notification(net::Peer& peer, Reader in);
  void cancel(net::Peer& peer, std::uint32_t id);
  void forget(net::Peer& peer, const net::CloseInfo& close_info);

  bool is_joining(net::Peer& peer) const;
  bool in_use() const { return !jobs_.empty() || admission_.expects_latecomers(); }

  /// Starts a job that has formed, here or at another coordinator.
  const JobState& start_job(const JobStart& start);

  /// As the methods of JobState, for all jobs.
  void hand_over();
  bool is_handing_over();

 private:
  struct Member {
    JobState* job;
    int rank;
  };

  std::optional<Member> find_member(const net::Peer& peer);
  Member member_of(const net::Peer& peer);
  void join_running(net::Peer& peer, std::uint32_t id, JoinRequest request);
  void join(net::Peer& peer, std::uint32_t id, const JoinRequest& request);
  void refuse_other_job(const net::Peer& peer, const JoinRequest& request) const;
  void refuse_stray(const net::Peer& peer, const JoinRequest& request) const;
  JobInfo start_new_job(const Admission::Joiners& joiners);
  /// A rank gets its own job. Any other client gets all jobs, including the one that is forming.
  std::vector<JobSnapshot> snapshots(const net::Peer& peer);

  net::Loop& loop_;
  bool rank_0_hosts_;
  JoinRequest host_;
  Process self_ = Process::self();
  Admission admission_;
  std::list<JobState> jobs_;
  std::uint64_t started_ = 0;
};

/// Hands the coordinator's jobs over, and says goodbye to the clients of its server. Both live on
/// the loop, whose thread must not call this.
void shut_down(net::Loop& loop, Coordinator& coordinator, net::Server& server);

}  // namespace rankwise::coordinator
