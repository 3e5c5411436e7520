#pragma once

#include <list>
#include <unordered_map>

#include "coordinator/job_state.h"
#include "coordinator/admission.h"

namespace rankwise::store {

/// Which client is which rank of which job, on the server. One store can serve any number of jobs,
/// together or in turn; one forms at a time.
class Registry {
 public:
  /// With `rank_0_hosts`, only this process may be rank 0, and `host` is its card.
  Registry(net::Loop& loop, bool rank_0_hosts, Card host);

  void join(net::Peer& peer, std::uint32_t id, const Card& card);
  void note_exit(const Exit& exit) { lobby_.note_exit(exit); }
  void attend(net::Peer& peer, std::uint32_t id, Attendance attendance);
  void muster(net::Peer& peer, std::uint32_t id, const Muster& muster);
  void call_roll(net::Peer& peer, std::uint32_t id, Question question, const std::string& group);
  /// For a rank, its job. For another client, all jobs, and the one that is forming.
  std::vector<Census> census(net::Peer& peer) const;
  /// A roll call for any client. Nobody answers if the job is over.
  void survey(net::Peer& peer, std::uint32_t id, std::uint64_t job, Question question);
  std::vector<Process> identify(net::Peer& peer, const std::vector<int>& ranks) const;
  void relay(net::Peer& peer, Notice notice);
  void cancel(net::Peer& peer, std::uint32_t id);
  void forget(net::Peer& peer, const net::Ending& ending);

  bool is_joining(net::Peer& peer) const { return lobby_.holds(peer); }
  bool in_use() const { return !jobs_.empty() || lobby_.expects_latecomers(); }

 private:
  struct Seat {
    std::list<Job>::iterator job;
    int rank;
  };

  const Seat& seat_of(net::Peer& peer) const;
  void refuse_other_job(const net::Peer& peer, const Card& card) const;
  void refuse_intruder(const net::Peer& peer, const Card& card) const;
  void start_job(const std::vector<Lobby::Guest>& guests);

  net::Loop& loop_;
  bool rank_0_hosts_;
  Card host_;
  Process self_ = Process::self();
  Lobby lobby_;
  std::list<Job> jobs_;
  std::uint64_t started_ = 0;
  std::unordered_map<net::Peer*, Seat> seats_;
};

}  // namespace rankwise::store
