// Who may decide where a job goes on, and the messages by which its coordinator moves.
//
// The ranks that have a vote are on a roster. A coordinator proposes a new roster whenever ranks
// have gone or come, and installs it once all of its ranks have acknowledged it. A rank cannot know
// whether the last proposal that it saw was installed, so it keeps both. Any coordinator, old or
// new, needs a majority of each roster that may be in force. This is dynamic voting.
// test/model/failover.pml is a model of it.
#pragma once

#include <set>

#include "coordinator/protocol.h"

namespace rankwise::coordinator {

struct Roster {
  std::uint32_t term = 0;  ///< That of the coordinator which proposed it.
  std::uint32_t number = 0;
  RankRuns members;

  auto version() const { return std::pair(term, number); }
  RANKWISE_FIELDS(term, number, members)
};

/// What each rank knows of the job's rosters.
struct Rosters {
  std::string nonce;  ///< That of JobInfo, which names the job.
  Process origin;     ///< The process of the store at which the job formed.
  /// The last roster that is known to be installed, and then the later proposals, oldest first.
  std::vector<Roster> list;
  std::vector<int> gone;  ///< Their ranks that have left or are proved dead, ascending.
  /// Their ranks whose connections have just closed, and whose deaths are still being probed.
  std::vector<int> dying{};
  int next_rank = 0;

  /// Whether `voters` are more than half of each roster, not counting the ranks that are gone. Half
  /// is enough in a roster of the term `own_term`, which its coordinator passes.
  bool is_quorum(const std::set<int>& voters, std::optional<std::uint32_t> own_term) const;
  bool is_gone(int rank) const;
  void note_gone(int rank);
  /// Adds what another rank knows.
  void merge(const Rosters& other);
  /// The error of `voters`, who are no quorum.
  Failure no_quorum(const std::set<int>& voters) const;

  RANKWISE_FIELDS(nonce, origin, list, gone, dying, next_rank)
};

/// Where each rank's standby listens. Neighbours on one host share their address when encoded.
struct Contacts {
  std::map<int, net::Endpoint> by_rank;

  void write(Writer& out) const;
  static Contacts read(Reader& in);
};

/// A rank acknowledges it if its list ends with a proposal.
struct RosterUpdate {
  Rosters rosters;
  Contacts contacts;          ///< It is empty if the ranks have them already.
  std::string store_address;  ///< As in JobInfo.
  /// The coordinator is about to say goodbye, so the ranks keep their notifications for the next.
  bool hands_over = false;
  RANKWISE_FIELDS(rosters, contacts, store_address, hands_over)
};

/// What a rank remembers of a group's membership, from which a new coordinator rebuilds its own.
struct GroupRecord {
  std::string id;
  bool held = false;    ///< Whether the rank may still ask for a view of it.
  bool formed = false;  ///< Whether all its ranks have held it, so that the others have opted out.
  std::optional<MembershipResult> last{};
  RANKWISE_FIELDS(id, held, formed, last)
};

/// A rank that has lost the coordinator asks a standby to be the next. The reply is that standby's
/// Process. An AbortedError means that it should ask another, a TimeoutError that no quorum came,
/// and a PeerLostError that the job has gone on without the rank.
struct Rejoin {
  JoinRequest member;
  Rosters rosters;
  std::vector<GroupRecord> groups;
  bool own = false;      ///< Whether the standby is the rank's own.
  Seconds proof_time{};  ///< How much longer a refused connection proves a death.
  /// The old coordinator, unless it said goodbye. Refusals count only if it is proved dead too, or
  /// else it may have given up on this rank and gone on.
  std::optional<net::Endpoint> lost{};
  RANKWISE_FIELDS(member, rosters, groups, own, proof_time, lost)
};

// A rank whose port refuses connections is dead, but may have gone on elsewhere before it died. So
// a refusal counts only just after a loss, and no election leaves out a silent rank that soon.
constexpr Seconds proof_time(Seconds heartbeat_timeout) { return heartbeat_timeout / 4; }
constexpr Seconds election_wait(Seconds heartbeat_timeout) { return heartbeat_timeout / 2; }

}  // namespace rankwise::coordinator
