#pragma once

// What a job's ranks are doing, and what they have done.

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rankwise/export.h"
#include "rankwise/runtime.h"

namespace rankwise {

/// One call of one rank.
struct CallRecord {
  enum State : std::uint8_t { Running, Done, Failed };

  std::uint64_t number = 0;  ///< A collective's number in its group, from 1. 0 for a message.
  std::string call;          ///< "all_reduce(float32[1024], sum)"
  State state = Running;
  bool awaited = false;  ///< False for a message that runs while nobody has waited for it.
  int peer = -1;         ///< The global rank that a message names, if any.
  std::chrono::system_clock::time_point start;
  Seconds duration{};  ///< So far, if it is running.
};

/// A rank's use of a group in the last second, or in as much of that as its history covers.
struct Activity {
  double calls_per_second = 0;
  /// It counts one rank's part of each call, and leaves out trees and parts of uneven lengths.
  double bytes_per_second = 0;
  double share_in_calls = 0;  ///< From 0 to 1.
};

struct GroupStatus {
  std::string id;
  std::string error;      ///< Empty unless it has failed.
  bool replaced = false;  ///< Whether shrink() was called on it.
  /// Oldest first: the history, or else the running calls, the last collective and the last
  /// message.
  std::vector<CallRecord> calls;
  std::string backend{};  ///< The one for host memory. It is empty until the group has formed.
  bool encrypts_arrays = true;  ///< It is false with RANKWISE_ENCRYPT=0.
  Activity activity{};
};

struct RankStatus {
  enum State : std::uint8_t {
    Answered,
    Silent,   ///< It is connected, and did not answer in time.
    Left,     ///< It closed its groups or exited.
    Lost,     ///< It died, or its heartbeats ended.
    Joining,  ///< It waits for the others to join.
    Missing,  ///< It has not joined.
  };

  int rank = 0;
  State state = Missing;
  std::string host;
  int pid = 0;
  std::vector<GroupStatus> groups;  ///< Its open groups, if it answered.
  /// If it was asked for, the Python stack of the thread that joined the job, outermost first.
  std::vector<std::string> stack{};
};

/// A job's ranks, in order.
using JobStatus = std::vector<RankStatus>;

struct InspectOptions {
  std::optional<std::string> token{};  ///< Default: RANKWISE_TOKEN, or the key file.
  bool history = false;
  bool stacks = false;
};

/// Asks the jobs of the store at that address, from any process. Ranks answer on a thread of the
/// library, whatever their program is doing. It takes up to 2 s for each job with a silent rank.
RANKWISE_API std::vector<JobStatus> inspect(const std::string& host, int port,
                                            const InspectOptions& options = {});

/// The calls as JSON in the Trace Event Format, which Perfetto and chrome://tracing open.
RANKWISE_API std::string to_trace(std::span<const RankStatus> ranks);

}  // namespace rankwise
