#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "base/deadline.h"
#include "net/server.h"
#include "coordinator/protocol.h"
#include "diagnostics/status_codec.h"

namespace rankwise::coordinator {

/// The ranks that wait for a group to form, on the server. Whatever spoils the attempt is told to
/// all of them at once.
class Admission {
 public:
  struct Guest {
    net::Peer* peer;
    std::uint32_t id;
    JoinRequest card;
  };

  /// Returns all the guests, by rank, if this one completes them; the lobby is then empty again.
  std::vector<Guest> enter(Guest guest);

  /// Rejects a guest whose rank is another's, and with it everyone who waits and the ranks that are
  /// still on their way, the rightful one too.
  void refuse_impostor(const Guest& guest, const Failure& conflict);

  /// From now on, groups of that size are refused with the first such exit as the cause.
  void note_exit(const ExitReport& exit);

  void cancel(net::Peer& peer, std::uint32_t id);
  void forget(net::Peer& peer, const net::CloseInfo& close_info);

  /// It has no members if nobody waits.
  JobSnapshot census() const;

  /// One of those who wait, with a job id if any has one. Null if nobody waits.
  const Guest* representative() const;

  bool holds(net::Peer& peer) const { return ranks_.contains(&peer); }

  /// Whether ranks may yet arrive that should hear why the attempt failed.
  bool expects_latecomers() const { return spoiled_ && !spoiled_->until.passed(); }

 private:
  struct Spoiled {
    Failure cause;
    int world_size;  ///< The largest that was claimed, since it may be the true one.
    std::set<int> told;
    Deadline until;
  };

  std::optional<Failure> find_conflict(const Guest& guest) const;
  /// Rejects those who wait, and for a while the ranks that come later, apart from the `told`.
  void spoil(int world_size, std::set<int> told, const Failure& cause);
  void reject_all(const Failure& failure);

  std::map<int, Guest> guests_;  ///< By rank.
  std::map<net::Peer*, int> ranks_;
  std::optional<Spoiled> spoiled_;
  std::optional<ExitReport> exit_;
  int representative_ = 0;  ///< Its rank, while anybody waits.
};

/// The error for two processes that claim one rank.
Failure double_claim(int rank, const Process& first, const Process& second);

/// The error for two ranks that differ in a setting. It blames the higher rank.
Failure disagreement(std::string_view setting, int rank, const Process& process,
                     std::string_view value, int other_rank, const Process& other_process,
                     std::string_view other_value);

}  // namespace rankwise::coordinator
