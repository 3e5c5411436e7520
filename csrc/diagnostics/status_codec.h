#pragma once

// How the types of rankwise/status.h travel, from the ranks by way of the server to whoever asks.

#include <map>
#include <string>
#include <vector>

#include "base/process.h"
#include "rankwise/status.h"

namespace rankwise::diagnostics {

/// A roll call asks for one of these.
enum class Query : std::uint8_t {
  Progress,  ///< Which call a rank has reached in one group.
  Status,
  History,
  Waits,  ///< Which ranks a rank is waiting for, in any group.
};

/// What the server knows of a job without asking its ranks.
struct JobSnapshot {
  struct Member {
    RankStatus::State state = RankStatus::Missing;  ///< Silent if it is connected.
    Process process{};

    void write(Writer& out) const { out.put(state, process); }
    static Member read(Reader& in);
  };

  std::uint64_t job = 0;  ///< 0 for one that is still forming.
  std::vector<Member> members;

  void write(Writer& out) const { out.put(job, members); }
  static JobSnapshot read(Reader& in) {
    return {in.get<std::uint64_t>(), in.get<std::vector<Member>>()};
  }
};

/// One group's part of a rank's answer. The parts are simply joined.
std::string encode_status(const GroupStatus& group);

/// `answers` is by rank.
JobStatus combine(const JobSnapshot& census, const std::map<int, std::string>& answers);

}  // namespace rankwise::diagnostics
