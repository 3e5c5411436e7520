#pragma once

#include "coordinator/death_probes.h"
#include "coordinator/job_state.h"

namespace rankwise::coordinator {

/// A standby's side of the choice of a new coordinator. It is a round whose participants are not
/// known in advance: it holds the ranks that have lost the old one, and takes over if its own rank
/// is among them and they are a quorum. It lives on its loop's thread.
class Election {
 public:
  /// `wait` is how long it waits for more ranks after the last has come. `take_over` must reply to
  /// the ranks.
  Election(net::Loop& loop, const Contacts& contacts, Seconds wait,
           std::function<void(const JobStart&)> take_over);

  void add(net::Peer& peer, std::uint32_t id, Rejoin rejoin);
  void forget(const net::Peer& peer);
  /// Refuses the ranks that an installed roster has left out.
  void refuse_evicted(const Roster& installed);
  void reject_all(const Failure& failure);

 private:
  struct Voter {
    net::Peer* peer;
    std::uint32_t id;
    Rejoin rejoin;
  };

  void probe(int rank);
  void on_probes_ended(const std::vector<int>& dead);
  /// With `expired`, it waits no longer for those who have not come.
  void decide(bool expired);
  void clear();

  const Contacts& contacts_;
  Seconds wait_;
  std::function<void(const JobStart&)> take_over_;
  std::map<int, Voter> voters_;
  std::optional<int> own_rank_;
  std::optional<Rosters> rosters_;  ///< All that the voters know, and what the probes have found.
  Deadline proof_deadline_{Seconds{0}};
  std::set<int> refused_;  ///< These count once the old coordinator is among them.
  DeathProbes probes_;
  net::Timer timer_;
  net::Timer soon_;  ///< Many ranks come at once, and one decision serves them all.
};

}  // namespace rankwise::coordinator
