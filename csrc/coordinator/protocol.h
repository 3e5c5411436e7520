#pragma once

// What ranks and the store's server tell each other about a job.

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/failure.h"
#include "base/process.h"
#include "rankwise/runtime.h"

namespace rankwise::coordinator {

/// A rank's request to join. The version comes first so that any later library can read it.
struct JoinRequest {
  std::string version;
  int rank = 0;
  int world_size = 0;
  std::string backend;  ///< As asked for, so "auto" is allowed.
  std::string host;     ///< Equal for ranks that expect to be able to share memory.
  std::string job{};    ///< The job's id. Ranks that were started by other means may lack it.
  /// Names the one launch that started all `world_size` ranks, so none of them lacks it.
  std::string launch{};

  void write(Writer& out) const { out.put(version, rank, world_size, backend, host, job, launch); }
  static JoinRequest read(Reader& in) {
    JoinRequest card{in.get<std::string>(), in.get<int>(),         in.get<int>(),
              in.get<std::string>(), in.get<std::string>(), in.get<std::string>()};
    // Another version's card may end here, and must get as far as the comparison of versions.
    if (!in.rest().empty()) card.launch = in.get<std::string>();
    return card;
  }
};

/// A launcher's word that some of its ranks have ended, so that no group of all of them can form.
struct ExitReport {
  int world_size = 0;
  std::vector<int> ranks;
  std::string what;  ///< Such as "rank 2 (pid 4121) exited with code 0".

  void write(Writer& out) const { out.put(world_size, ranks, what); }
  static ExitReport read(Reader& in) {
    return {in.get<int>(), in.get<std::vector<int>>(), in.get<std::string>()};
  }
};

/// Consecutive ranks on one host. Hosts are numbered in order of their first rank.
struct HostRun {
  int host = 0;
  int ranks = 0;

  void write(Writer& out) const { out.put(host, ranks); }
  static HostRun read(Reader& in) { return {in.get<int>(), in.get<int>()}; }
};

/// The reply to a JoinRequest, the same for all ranks.
struct JobInfo {
  std::string secret;           ///< Known to this job's ranks alone.
  std::vector<HostRun> layout;  ///< Its size follows the hosts, if their ranks are consecutive.
  bool rank_0_hosts = false;    ///< Whether the store lives in rank 0's process.
  Process store_process;
  std::string store_address{};  ///< Where other hosts reached the store. Empty if none did.

  void write(Writer& out) const {
    out.put(secret, layout, rank_0_hosts, store_process, store_address);
  }
  static JobInfo read(Reader& in) {
    return {in.get<std::string>(), in.get<std::vector<HostRun>>(), in.get<bool>(),
            in.get<Process>(), in.get<std::string>()};
  }
};

/// One rank's part in a meeting: all who name it wait for each other, and get everyone's note.
struct BarrierRequest {
  std::string meeting;
  int index = 0;
  int count = 0;
  std::string note;

  void write(Writer& out) const { out.put(meeting, index, count, note); }
  static BarrierRequest read(Reader& in) {
    return {in.get<std::string>(), in.get<int>(), in.get<int>(), in.get<std::string>()};
  }
};

/// News that the server passes on: to all of a job's ranks, unless its kind says otherwise.
struct Notice {
  enum Kind : std::uint8_t {
    Died,      ///< The rank's process is gone. It concerns all its groups, and `group` is empty.
    Failed,    ///< The rank has failed the group.
    Left,      ///< The ranks will make no more calls on the group. That is an error only for those
               ///< who come to need them.
    Refused,   ///< The ranks did not make a collective. `text` has its number and their reason.
    Letter,    ///< For one rank. `ranks` has the receiver on its way in, and the sender on its way
               ///< out.
    RollCall,  ///< From the server. `ranks` has the roll's number, and `text` its Query.
    Answer,    ///< To the server, with that number.
    Excuse,    ///< To the server: the rank will not shrink the group. `ranks` has the group's size.
  };

  Kind kind = Died;
  std::string group;
  std::vector<int> ranks;  ///< Global.
  /// A rank that left because it needed one who had left earlier passes on that error.
  std::optional<Failure> failure{};
  std::string text{};

  void write(Writer& out) const { out.put(kind, group, ranks, failure, text); }
  static Notice read(Reader& in);
};

/// Ranks in any order. Its size follows the gaps between them.
struct RankRuns {
  std::vector<int> bounds;  ///< The first and the last of each run.

  static RankRuns of(std::span<const int> ranks);
  /// Throws Error unless they are at most `size` ranks, all below `size`.
  std::vector<int> expand(int size) const;
};

/// One rank's part in finding out who is left of a group.
struct MembershipRequest {
  std::string group;
  std::uint32_t round = 0;  ///< From 1.
  RankRuns ranks;           ///< Those who were left before.
  Seconds timeout{};
  std::optional<Failure> trouble{};  ///< What went wrong since the last round.

  void write(Writer& out) const { out.put(group, round, ranks.bounds, timeout.count(), trouble); }
  static MembershipRequest read(Reader& in);
};

/// The reply to a MembershipRequest, the same for all who attend.
struct MembershipResult {
  std::vector<int> gone;
  std::vector<int> late;  ///< Alive, but not there by the timeout. Ascending.
  std::optional<Failure> trouble;

  void write(Writer& out) const { out.put(gone, late, trouble); }
  static MembershipResult read(Reader& in) {
    return {in.get<std::vector<int>>(), in.get<std::vector<int>>(),
            in.get<std::optional<Failure>>()};
  }
};

/// The reply to a meeting or a roll call: texts by index or by rank.
std::map<int, std::string> decode_notes(std::string_view reply);

/// The error of a rank that wakes to find that it was declared lost.
Failure woke_too_late(int rank, const Process& process);

/// How long the server waits for the answers to a roll call.
inline constexpr Seconds kRollCallTime{2};
/// The same for Query::Waits, which every timeout asks before it is reported.
inline constexpr Seconds kWaitsRollCallTime{0.5};

/// "rank 3 (node-b, pid 4121)"
inline std::string describe_rank(int rank, const Process& process) {
  return "rank " + std::to_string(rank) + " (" + process.describe() + ")";
}

}  // namespace rankwise::coordinator
