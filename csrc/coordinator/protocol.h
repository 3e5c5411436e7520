// The messages between a job's ranks and its coordinator. A rank here is always a global rank,
// which is its id in the job and is never given to another process.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/failure.h"
#include "base/process.h"
#include "net/socket.h"
#include "rankwise/status.h"
#include "rankwise/store.h"

namespace rankwise::coordinator {

/// The first byte of a message to the store's port, which serves both the keys and the coordinator.
/// Keys, Join and Post keep their numbers, so that different versions get as far as comparing them.
enum class Topic : std::uint8_t {
  Keys,
  Join,
  Barrier,
  Identify,
  Query,
  Membership,
  Snapshot,
  QueryJob,
  Post,
  PostOnDisconnect,
  ReportExit,
  JoinRunning,
  Rejoin,
  Locate,
  // The rest are notifications, which get no reply.
  Publish,
  PeerMessage,
  Answer,
  OptOut,
  Acknowledge,
};

/// The largest frame on a connection to that port.
inline constexpr std::size_t kMaxFrameBytes = Store::kMaxCallBytes + 1024;

/// A list of ranks in any order, compressed into runs of consecutive ranks.
struct RankRuns {
  std::vector<int> bounds;  ///< The first and the last rank of each run.

  static RankRuns of(std::span<const int> ranks);
  /// Throws Error if there are more than `size` ranks, or one is not below `size`.
  std::vector<int> expand(int size) const;
  bool contains(int rank) const;
  RANKWISE_FIELDS(bounds)
};

/// A number of consecutive members that share a host.
struct HostRun {
  int host = 0;
  int ranks = 0;
  RANKWISE_FIELDS(host, ranks)
};

/// The members of a group and their hosts, as one round at the coordinator has decided them. Its
/// size grows with the number of hosts, not ranks, if each host's ranks are consecutive.
struct View {
  std::uint32_t epoch = 0;  ///< It is 0 when the job forms, and grows with each round of a group.
  RankRuns members;
  std::vector<HostRun> hosts;

  /// `hosts` has the host of each member.
  static View of(std::uint32_t epoch, std::span<const int> members, std::span<const int> hosts);
  /// The host of each member, in the members' order.
  std::vector<int> member_hosts() const;
  RANKWISE_FIELDS(epoch, members, hosts)
};

/// A newcomer, who joins a running job, has no rank, world size or list.
struct JoinRequest {
  std::string version;  ///< It comes first, so that every later version can read it.
  int rank = 0;
  int world_size = 0;
  std::string backend;  ///< The name that the user gave, which may be "auto".
  std::string host;     ///< Equal for ranks that expect to be able to share memory.
  std::string job{};    ///< The job's id. Ranks that were started by other means may lack it.
  /// Names the one launch that started all `world_size` ranks, so none of them lacks it.
  std::string launch{};
  bool encrypt = true;
  /// The job's ranks in their order, unless they are 0 to `world_size` - 1.
  RankRuns listed{};
  /// Where the rank's standby listens. The port is 0 in a job whose coordinator cannot move.
  net::Endpoint standby{};
  bool standby_on_all_interfaces = false;
  std::optional<Failure> problem{};  ///< Why the rank cannot take part, for all the ranks to hear.

  RankRuns members() const {
    return listed.bounds.empty() ? RankRuns{{0, world_size - 1}} : listed;
  }
  /// The rank that is rank 0 in the job's first group.
  int first_rank() const { return listed.bounds.empty() ? 0 : listed.bounds.front(); }

  RANKWISE_FIELDS(version, rank, world_size, backend, host, job, launch, encrypt, listed, standby,
                  standby_on_all_interfaces, problem)
};

/// The reply to a JoinRequest, which is the same for all ranks.
struct JobInfo {
  std::string nonce;  ///< Each rank derives the job's own secret from it.
  View view;
  std::optional<int> host_rank;  ///< The rank in whose process the coordinator runs, if any.
  Process store_process;
  std::string store_address{};  ///< Where other hosts reached the store. Empty if none did.
  RANKWISE_FIELDS(nonce, view, host_rank, store_process, store_address)
};

/// The reply to a newcomer. It is now one of the last ranks of the first view of a grow().
struct Admittance {
  JobInfo job;
  int rank = 0;
  int newcomers = 0;
  std::string group;  ///< The name under which the rounds of that grow() go on.
  std::uint32_t term = 0;
  std::string backend;  ///< The newcomer takes this and the id as its own.
  std::string job_id;
  RANKWISE_FIELDS(job, rank, newcomers, group, term, backend, job_id)
};

/// A launcher reports that some of its ranks have exited, so a group of all of them cannot form.
struct ExitReport {
  int world_size = 0;
  std::vector<int> ranks;
  std::string what;  ///< Such as "rank 2 (pid 4121) exited with code 0".
  RANKWISE_FIELDS(world_size, ranks, what)
};

/// The `count` ranks that use the same name wait for each other, and each gets all the payloads.
struct BarrierRequest {
  std::string name;
  int index = 0;
  int count = 0;
  std::string payload;
  RANKWISE_FIELDS(name, index, count, payload)
};

/// Asks for a group's next view, which has those of `members` that also ask for it in time.
struct MembershipRequest {
  /// What becomes of newcomers, if all the members come.
  enum Newcomers : std::uint8_t {
    Ignore,
    Admit,   ///< Those who wait are added to the view, but have no vote yet.
    Enroll,  ///< Those in the view are added to the job's roster.
  };

  std::string group;
  std::uint32_t epoch = 0;  ///< That of the last view which the rank has seen.
  RankRuns members;
  Seconds timeout{};
  std::optional<Failure> error{};  ///< What went wrong on this rank since that view.
  Newcomers newcomers = Ignore;
  /// How much longer the round waits for ranks without a vote, once all the others have come.
  Seconds newcomer_timeout = Seconds::max();
  RANKWISE_FIELDS(group, epoch, members, timeout, error, newcomers, newcomer_timeout)
};

/// The reply to a MembershipRequest, which is the same for all members of the view.
struct MembershipResult {
  View view;
  std::vector<int> late;  ///< The ranks that are alive but did not ask in time, ascending.
  std::optional<Failure> error;
  std::uint32_t term = 0;  ///< It grows each time the coordinator moves.
  RANKWISE_FIELDS(view, late, error, term)
};

/// What the coordinator can ask all ranks. Their network threads answer.
enum class Query : std::uint8_t {
  Progress,  ///< Which call the rank has reached in one group.
  Status,
  History,
  Stack,
  UserLine,    ///< The line of the user's code that the rank is at, or that began its call.
  DTypeNames,  ///< The names of the opaque dtypes that the rank has used.
  Waits,       ///< Which ranks the rank is waiting for, in any group.
};

/// How long the coordinator waits for answers. The last three queries delay the report of an error,
/// so they get less time.
constexpr Seconds query_timeout(Query query) { return Seconds{query >= Query::UserLine ? 0.5 : 2}; }

/// Something that the coordinator tells a rank.
struct Event {
  enum Kind : std::uint8_t {
    // A rank publishes these three, and all the job's ranks get them.
    Failed,    ///< The rank has failed the group.
    Left,      ///< The ranks make no more calls on the group, which fails only those who need them.
    Refused,   ///< The ranks did not make a collective. `text` has its number and their reason.
    RankLost,  ///< The rank's process is gone, which concerns all its groups.
    /// The client makes this one itself when its connection breaks. The coordinator sends it when
    /// it steps down.
    CoordinatorLost,
    PeerMessage,  ///< The rank has sent `text` to this rank alone.
    Query,        ///< `text` has the query's id and what it asks.
    Dismissed,    ///< The coordinator has no quorum, and gives up.
    Roster,       ///< `text` has a RosterUpdate.
    View,         ///< `text` has the MembershipResult of a round that concerned the rank.
    Newcomers,    ///< `text` says whether any newcomer waits.
  };

  Kind kind = Failed;
  std::string group;
  std::vector<int> ranks{};  ///< The ranks that it comes from. The coordinator fills them in.
  /// A rank that has left because of an error passes that error on.
  std::optional<Failure> failure{};
  std::string text{};
  RANKWISE_FIELDS(kind, group, ranks, failure, text)
};

/// What the coordinator knows of a job without asking its ranks.
struct JobSnapshot {
  struct Member {
    RankStatus::State state = RankStatus::Missing;  ///< It is Silent while the rank is connected.
    Process process{};
    int rank = 0;
    RANKWISE_FIELDS(state, process, rank)
  };

  std::uint64_t job = 0;        ///< It is 0 for a job that is still forming.
  std::vector<Member> members;  ///< By ascending rank.
  RANKWISE_FIELDS(job, members)
};

/// The reply to a barrier, by index, or to a query, by rank.
using Payloads = std::map<int, std::string>;
Payloads decode_payloads(std::string_view reply);

/// The error of a rank that resumes after the coordinator has declared it lost.
Failure evicted_error(int rank, const Process& process);

/// Returns a text such as "rank 3 (node-b, pid 4121)".
inline std::string describe_rank(int rank, const Process& process) {
  return "rank " + std::to_string(rank) + " (" + process.describe() + ")";
}

}  // namespace rankwise::coordinator
