#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/protocol.h"

namespace rankwise::diagnostics {

/// One wait of a rank. Ranks are global here.
struct Wait {
  std::string call;  ///< "recv(float32[4], src=1, tag=0)"
  coordinator::RankRuns ranks;
  /// If set, it needs only those of the ranks that have not entered the collective of this number.
  std::optional<std::uint32_t> sequence{};

  RANKWISE_FIELDS(call, ranks, sequence)
};

/// One group's part of a rank's answer to Query::Waits. The parts are simply joined.
struct GroupWaits {
  std::string group;
  std::uint32_t entered = 0;  ///< The number of the last collective that the rank has entered.
  std::vector<Wait> waits;

  RANKWISE_FIELDS(group, entered, waits)
};

/// Who waits for whom in a job, across its groups.
class WaitGraph {
 public:
  /// Where the waits of one rank lead.
  struct Chain {
    std::vector<int> ends;   ///< The ranks that wait for nobody, ascending.
    std::vector<int> cycle;  ///< If there are none: those that wait for each other, ascending.
    std::vector<std::pair<int, std::string>> steps;  ///< Each rank on the way, and its wait.
  };

  /// `answers` is by rank.
  explicit WaitGraph(const std::map<int, std::string>& answers);

  /// The ranks that `rank` waits for itself, ascending.
  std::vector<int> needed_by(int rank) const;

  /// Follows the waits of `rank`, which needs the ranks in `needed`.
  Chain follow(int rank, const std::vector<int>& needed) const;

 private:
  std::vector<int> needed_by(const std::string& group, const Wait& wait) const;
  std::string describe(int rank) const;

  std::map<int, std::map<std::string, GroupWaits>> ranks_;
};

}  // namespace rankwise::diagnostics
