#include "coordinator/coordinator.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/environment.h"

namespace rankwise::coordinator {
namespace {

/// Without this, the ranks that do not fit would wait in the listener's queue until the timeout.
void require_room_for(int ranks, const Process& host) {
  constexpr rlim_t kForOtherUses = 32;
  const rlim_t needed = ranks + kForOtherUses;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return;
  throw RendezvousError(
      fmt::format("the store's process ({}) may open {} descriptors, and {} ranks need at least "
                  "{}. Raise `ulimit -n` where it is started.",
                  host.describe(), limit.rlim_cur, ranks, needed));
}

/// Throws RendezvousError if the ids show that the newcomer is of another job than `known`.
void require_same_job(const JoinRequest& request, const Process& process, const JoinRequest& known,
                      const Process& known_process) {
  const auto conflict = [](const std::string& a, const std::string& b) {
    return !a.empty() && !b.empty() && a != b;
  };
  const bool other_job = conflict(request.job, known.job);
  const bool other_launch = request.world_size == known.world_size
                                ? request.launch != known.launch
                                : conflict(request.launch, known.launch);
  if (!other_job && !other_launch) return;
  const auto id_of = [&](const JoinRequest& each) -> std::string {
    if (!other_job && !each.launch.empty()) return each.launch;
    return each.job.empty() ? "no job id" : each.job;
  };
  throw RendezvousError(
      fmt::format("{} has {}, but the store that it reached serves {}, which has {}. Give each job "
                  "its own MASTER_PORT. If they are one job, give all its ranks the same "
                  "RANKWISE_JOB_ID.",
                  describe_rank(request.rank, process), id_of(request),
                  describe_rank(known.rank, known_process), id_of(known)),
      {request.rank});
}

}  // namespace

Coordinator::Coordinator(net::Loop& loop, bool rank_0_hosts, JoinRequest host)
    : loop_(loop),
      rank_0_hosts_(rank_0_hosts),
      host_(std::move(host)),
      admission_(loop, [this](const auto& joiners) { return start_new_job(joiners); }) {}

void Coordinator::join(net::Peer& peer, std::uint32_t id, const JoinRequest& request) {
  if (request.world_size < 1 || request.world_size > env::kMaxWorldSize || request.rank < 0 ||
      !request.members().contains(request.rank) || find_member(peer) || is_joining(peer)) {
    throw Error("received a malformed request to join");
  }
  refuse_other_job(peer, request);
  require_room_for(request.world_size, self_);
  if (rank_0_hosts_ && request.rank == host_.rank && peer.process() != self_) {
    Failure conflict = double_claim(host_.rank, self_, peer.process());
    if (!jobs_.empty()) conflict.raise();
    return admission_.refuse_duplicate({&peer, id, request}, conflict);
  }
  refuse_stray(peer, request);
  admission_.add({&peer, id, request});
}

void Coordinator::refuse_other_job(const net::Peer& peer, const JoinRequest& request) const {
  if (rank_0_hosts_) require_same_job(request, peer.process(), host_, self_);
  if (const Joiner* joiner = admission_.representative()) {
    require_same_job(request, peer.process(), joiner->request, joiner->peer->process());
  }
}

/// A process that comes too late for a running job would otherwise wait out its timeout for the
/// next one. A member that forms another group is let in, and so is the successor of a rank that
/// left.
void Coordinator::refuse_stray(const net::Peer& peer, const JoinRequest& request) const {
  if (jobs_.empty()) return;
  const MemberTable& members = jobs_.back().members();
  for (const auto& [rank, member] : members.all()) {
    if (member.process == peer.process()) return;
  }
  if (members.peer(request.rank) != nullptr) {
    double_claim(request.rank, members.at(request.rank).process, peer.process()).raise();
  }
  const int size = members.present();
  if (request.world_size != size && size == std::ssize(members.all())) {
    const auto& [first, member] = *members.all().begin();
    disagreement("world size", first, member.process, std::to_string(size), request.rank,
                 peer.process(), std::to_string(request.world_size))
        .raise();
  }
}

void Coordinator::join_running(net::Peer& peer, std::uint32_t id, JoinRequest request) {
  if (find_member(peer) || is_joining(peer) || request.standby.port == 0) {
    throw Error("received a malformed request to join");
  }
  const auto job = std::ranges::find_if(jobs_, &JobState::is_running);
  if (job == jobs_.end()) throw PeerLostError("no job is running there");
  require_room_for(job->members().present() + 1, self_);
  job->add_newcomer({&peer, id, std::move(request)});
}

JobInfo Coordinator::start_new_job(const Admission::Joiners& joiners) {
  const int first = joiners.begin()->second.request.first_rank();
  return start_job({joiners,
                    rank_0_hosts_ ? std::optional(first) : std::nullopt,
                    {net::make_secret(), self_, {}, {}}})
      .info();
}

const JobState& Coordinator::start_job(const JobStart& start) {
  return jobs_.emplace_back(loop_, ++started_, start);
}

bool Coordinator::is_joining(net::Peer& peer) const {
  return admission_.holds(peer) ||
         std::ranges::any_of(jobs_, [&](const JobState& job) { return job.is_waiting(peer); });
}

std::optional<Coordinator::Member> Coordinator::find_member(const net::Peer& peer) {
  for (JobState& job : jobs_) {
    if (const auto rank = job.members().rank_of(peer)) return Member{&job, *rank};
  }
  return std::nullopt;
}

Coordinator::Member Coordinator::member_of(const net::Peer& peer) {
  if (const auto member = find_member(peer)) return *member;
  throw Error("this client has not joined a group");
}

void Coordinator::request(net::Peer& peer, std::uint32_t id, Topic topic, Reader& in) {
  switch (topic) {
    case Topic::Join:
      return join(peer, id, in.get<JoinRequest>());
    case Topic::JoinRunning:
      return join_running(peer, id, in.get<JoinRequest>());
    case Topic::ReportExit:
      admission_.report_exit(in.get<ExitReport>());
      return peer.reply(id);
    case Topic::Barrier:
      return member_of(peer).job->barrier(member_of(peer).rank, id, in.get<BarrierRequest>());
    case Topic::Membership:
      return member_of(peer).job->request_view(member_of(peer).rank, id,
                                               in.get<MembershipRequest>());
    case Topic::Query: {
      const auto query = in.get<Query>();
      return member_of(peer).job->query(peer, id, query, in.get<std::string>());
    }
    case Topic::QueryJob: {
      const auto job = std::ranges::find(jobs_, in.get<std::uint64_t>(), &JobState::number);
      return job != jobs_.end() ? job->query(peer, id, in.get<Query>(), "") : peer.reply(id);
    }
    case Topic::Identify: {
      std::vector<Process> processes;
      for (const int rank : in.get<std::vector<int>>())
        processes.push_back(member_of(peer).job->members().at(rank).process);
      return peer.reply(id, encode(processes));
    }
    case Topic::Snapshot:
      return peer.reply(id, encode(snapshots(peer)));
    default:
      throw Error("the store's server does not know this request; it may be an older version");
  }
}

void Coordinator::notification(net::Peer& peer, Reader in) {
  const auto topic = in.get<Topic>();
  member_of(peer).job->notification(member_of(peer).rank, topic, in);
}

std::vector<JobSnapshot> Coordinator::snapshots(const net::Peer& peer) {
  if (const auto member = find_member(peer)) return {member->job->snapshot()};
  std::vector<JobSnapshot> all;
  for (const JobState& job : jobs_) all.push_back(job.snapshot());
  if (JobSnapshot forming = admission_.snapshot(); !forming.members.empty())
    all.push_back(std::move(forming));
  return all;
}

void Coordinator::cancel(net::Peer& peer, std::uint32_t id) {
  admission_.cancel(peer, id);
  for (JobState& job : jobs_) job.cancel(peer, id);
}

void Coordinator::forget(net::Peer& peer, const net::CloseInfo& close_info) {
  admission_.forget(peer, close_info);
  for (JobState& job : jobs_) job.forget(peer, close_info);
  jobs_.remove_if([](const JobState& job) { return job.members().present() == 0; });
}

void Coordinator::hand_over() {
  for (JobState& job : jobs_) job.hand_over();
}

bool Coordinator::is_handing_over() {
  return std::ranges::count_if(jobs_, &JobState::is_handing_over) > 0;
}

void shut_down(net::Loop& loop, Coordinator& coordinator, net::Server& server) {
  const NoInterruptScope uninterrupted;
  const Deadline deadline(Seconds{1});
  loop.call([&] { coordinator.hand_over(); });
  poll_until(Deadline::never(), [&] {
    return loop.call([&] {
      if (coordinator.is_handing_over() && !deadline.passed()) return false;
      server.leave();
      return true;
    });
  });
  // This needs no deadline, because each connection limits the time of its own goodbye.
  poll_until(Deadline::never(), [&] { return !loop.call([&] { return server.has_clients(); }); });
}

}  // namespace rankwise::coordinator
