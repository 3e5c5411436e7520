#pragma once

// What ranks and the store's server tell each other about a job.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/failure.h"
#include "base/process.h"
#include "rankwise/runtime.h"

namespace rankwise::store {

/// A rank's request to join. The version comes first so that any later library can read it.
struct Card {
  std::string version;
  int rank = 0;
  int world_size = 0;
  std::string backend;  ///< As asked for, so "auto" is allowed.
  std::string host;     ///< Equal for ranks that expect to be able to share memory.
  std::string job{};    ///< The launcher's name for the job, if there is one and no token.

  void write(Writer& out) const { out.put(version, rank, world_size, backend, host, job); }
  static Card read(Reader& in) {
    return {in.get<std::string>(), in.get<int>(),         in.get<int>(),
            in.get<std::string>(), in.get<std::string>(), in.get<std::string>()};
  }
};

/// Consecutive ranks on one host. Hosts are numbered in order of their first rank.
struct HostRun {
  int host = 0;
  int ranks = 0;

  void write(Writer& out) const { out.put(host, ranks); }
  static HostRun read(Reader& in) { return {in.get<int>(), in.get<int>()}; }
};

/// The reply to a Card, the same for all ranks.
struct Roster {
  std::string secret;           ///< Known to this job's ranks alone.
  std::vector<HostRun> layout;  ///< Its size follows the hosts, if their ranks are consecutive.
  bool rank_0_hosts = false;    ///< Whether the store lives in rank 0's process.
  Process store_process;
  std::string store_address{};  ///< Where other hosts reached the store. Empty if none did.

  void write(Writer& out) const {
    out.put(secret, layout, rank_0_hosts, store_process, store_address);
  }
  static Roster read(Reader& in) {
    return {in.get<std::string>(), in.get<std::vector<HostRun>>(), in.get<bool>(),
            in.get<Process>(), in.get<std::string>()};
  }
};

/// One rank's part in a meeting: all who name it wait for each other, and get everyone's note.
struct Attendance {
  std::string meeting;
  int index = 0;
  int count = 0;
  std::string note;

  void write(Writer& out) const { out.put(meeting, index, count, note); }
  static Attendance read(Reader& in) {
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
    Letter,    ///< For one rank. `ranks` has the receiver on its way in, and the sender on its way
               ///< out.
    RollCall,  ///< From the server: what is everyone doing in the group?
    Answer,    ///< To the server. Its text is empty from those who are not in the group.
  };

  Kind kind = Died;
  std::string group;
  std::vector<int> ranks;  ///< Global.
  /// A rank that left because it needed one who had left earlier passes on that error.
  std::optional<Failure> failure{};
  std::string text{};

  void write(Writer& out) const {
    out.put(kind, group, ranks, text, failure.has_value());
    if (failure) out.put(*failure);
  }
  static Notice read(Reader& in) {
    Notice notice{in.get<Kind>(), in.get<std::string>(), in.get<std::vector<int>>()};
    notice.text = in.get<std::string>();
    if (in.get<bool>()) notice.failure = in.get<Failure>();
    if (notice.kind > Answer || (notice.kind < Left && !notice.failure) ||
        (notice.kind == Letter && notice.ranks.size() != 1)) {
      throw Error("received a malformed notice");
    }
    return notice;
  }
};

/// How long the server waits for the answers to a roll call.
inline constexpr Seconds kRollCallTime{2};

/// "rank 3 (node-b, pid 4121)"
inline std::string describe_rank(int rank, const Process& process) {
  return "rank " + std::to_string(rank) + " (" + process.describe() + ")";
}

}  // namespace rankwise::store
