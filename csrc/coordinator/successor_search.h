#pragma once

#include "coordinator/roster.h"
#include "net/client.h"

namespace rankwise::coordinator {

/// A rank's side of the choice of a new coordinator. All ranks ask the standbys in the order of
/// their ranks, so those that can reach each other meet at the same one. It blocks its thread.
class SuccessorSearch {
 public:
  struct Hooks {
    /// Begins to connect to a standby. It returns null if that has failed already.
    std::function<std::shared_ptr<net::Client>(const net::Endpoint&)> connect;
    std::function<void()> check;  ///< It throws if the search must end.
  };

  struct Successor {
    std::shared_ptr<net::Client> client;
    int rank = 0;
    Process process;
  };

  /// `contacts` are the candidates, and include this rank.
  SuccessorSearch(Rejoin request, Contacts contacts, Seconds heartbeat_timeout, Hooks hooks);

  /// Throws PeerLostError if the job has gone on without this rank, or if no quorum has come
  /// together within the heartbeat timeout.
  Successor run();

 private:
  using Candidate = std::map<int, net::Endpoint>::const_iterator;

  std::optional<Successor> ask_in_turn();
  /// Returns the first candidate from `next` on that answers, and moves `next` past it. It tries
  /// several at a time, since a lost host's ranks would each cost a timeout.
  std::optional<Successor> reach(Candidate& next);

  Rejoin request_;
  Contacts contacts_;
  Seconds answer_time_;
  Deadline proof_deadline_;
  Deadline deadline_;
  Hooks hooks_;
  Failure failure_;
};

}  // namespace rankwise::coordinator
