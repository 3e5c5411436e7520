#include "coordinator/coordinator.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/environment.h"
#include "net/address.h"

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
void require_same_job(const JoinRequest& card, const Process& process, const JoinRequest& known,
                      const Process& known_process) {
  const auto conflict = [](const std::string& a, const std::string& b) {
    return !a.empty() && !b.empty() && a != b;
  };
  const bool other_job = conflict(card.job, known.job);
  const bool other_launch = card.world_size == known.world_size
                                ? card.launch != known.launch
                                : conflict(card.launch, known.launch);
  if (!other_job && !other_launch) return;
  const auto id_of = [&](const JoinRequest& each) -> std::string {
    if (!other_job && !each.launch.empty()) return each.launch;
    return each.job.empty() ? "no job id" : each.job;
  };
  throw RendezvousError(
      fmt::format("{} has {}, but the store that it reached serves {}, which has {}. Give each job "
                  "its own MASTER_PORT. If they are one job, give all its ranks the same "
                  "RANKWISE_JOB_ID.",
                  describe_rank(card.rank, process), id_of(card),
                  describe_rank(known.rank, known_process), id_of(known)),
      {card.rank});
}

}  // namespace

Registry::Registry(net::Loop& loop, bool rank_0_hosts, JoinRequest host)
    : loop_(loop), rank_0_hosts_(rank_0_hosts), host_(std::move(host)) {}

void Registry::join(net::Peer& peer, std::uint32_t id, const JoinRequest& card) {
  if (card.rank < 0 || card.rank >= card.world_size || card.world_size > env::kMaxWorldSize ||
      seats_.contains(&peer) || lobby_.holds(peer)) {
    throw Error("received a malformed request to join");
  }
  refuse_other_job(peer, card);
  require_room_for(card.world_size, self_);
  if (rank_0_hosts_ && card.rank == 0 && peer.process() != self_) {
    Failure conflict = double_claim(0, self_, peer.process());
    if (!jobs_.empty()) conflict.raise();
    return lobby_.refuse_impostor({&peer, id, card}, conflict);
  }
  refuse_intruder(peer, card);
  if (const auto guests = lobby_.enter({&peer, id, card}); !guests.empty()) start_job(guests);
}

void Registry::refuse_other_job(const net::Peer& peer, const JoinRequest& card) const {
  if (rank_0_hosts_) require_same_job(card, peer.process(), host_, self_);
  if (const Admission::Guest* guest = lobby_.representative()) {
    require_same_job(card, peer.process(), guest->card, guest->peer->process());
  }
}

/// A process that comes too late for a running job would otherwise wait out its timeout for the
/// next one. A member that forms another group is no intruder, nor is the successor of one who
/// left.
void Registry::refuse_intruder(const net::Peer& peer, const JoinRequest& card) const {
  if (jobs_.empty()) return;
  const Job& job = jobs_.back();
  for (int rank = 0; rank < job.size(); ++rank) {
    if (job.process(rank) == peer.process()) return;
  }
  if (job.is_present(card.rank)) {
    double_claim(card.rank, job.process(card.rank), peer.process()).raise();
  }
  if (card.world_size != job.size() && job.present() == job.size()) {
    disagreement("world size", 0, job.process(0), std::to_string(job.size()), card.rank,
                 peer.process(), std::to_string(card.world_size))
        .raise();
  }
}

void Registry::start_job(const std::vector<Admission::Guest>& guests) {
  JobInfo job_info{net::make_secret(), {}, rank_0_hosts_, self_};
  std::unordered_map<std::string, int> hosts;
  std::vector<net::Peer*> members;
  for (const Admission::Guest& guest : guests) {
    const int host = hosts.emplace(guest.card.host, hosts.size()).first->second;
    if (job_info.layout.empty() || job_info.layout.back().host != host) job_info.layout.push_back({host});
    ++job_info.layout.back().ranks;
    members.push_back(guest.peer);
    if (job_info.store_address.empty()) {
      std::string reached = guest.peer->reached_address();
      if (!net::is_loopback(reached)) job_info.store_address = std::move(reached);
    }
  }
  const auto job = jobs_.emplace(jobs_.end(), loop_, ++started_, std::move(members), rank_0_hosts_);
  const auto payload = std::make_shared<const std::string>(encode(job_info));
  for (const Admission::Guest& guest : guests) {
    seats_.emplace(guest.peer, Seat{job, guest.card.rank});
    guest.peer->reply(guest.id, payload);
  }
}

const Registry::Seat& Registry::seat_of(net::Peer& peer) const {
  const auto seat = seats_.find(&peer);
  if (seat == seats_.end()) throw Error("this client has not joined a group");
  return seat->second;
}

void Registry::attend(net::Peer& peer, std::uint32_t id, BarrierRequest attendance) {
  const Seat& seat = seat_of(peer);
  seat.job->attend(seat.rank, id, std::move(attendance));
}

void Registry::muster(net::Peer& peer, std::uint32_t id, const MembershipRequest& muster) {
  const Seat& seat = seat_of(peer);
  seat.job->muster(seat.rank, id, muster);
}

void Registry::call_roll(net::Peer& peer, std::uint32_t id, Query query,
                         const std::string& group) {
  seat_of(peer).job->rolls().ask(peer, id, query, group);
}

std::vector<JobSnapshot> Registry::census(net::Peer& peer) const {
  if (seats_.contains(&peer)) return {seat_of(peer).job->census()};
  std::vector<JobSnapshot> all;
  for (const Job& job : jobs_) all.push_back(job.census());
  if (JobSnapshot forming = lobby_.census(); !forming.members.empty()) all.push_back(std::move(forming));
  return all;
}

void Registry::survey(net::Peer& peer, std::uint32_t id, std::uint64_t job, Query query) {
  const auto found = std::ranges::find(jobs_, job, &Job::number);
  if (found == jobs_.end()) return peer.reply(id);
  found->rolls().ask(peer, id, query, "");
}

std::vector<Process> Registry::identify(net::Peer& peer, const std::vector<int>& ranks) const {
  std::vector<Process> processes;
  processes.reserve(ranks.size());
  for (const int rank : ranks) processes.push_back(seat_of(peer).job->process(rank));
  return processes;
}

void Registry::relay(net::Peer& peer, Notice notification) {
  const Seat& seat = seat_of(peer);
  seat.job->relay(seat.rank, std::move(notification));
}

void Registry::cancel(net::Peer& peer, std::uint32_t id) {
  lobby_.cancel(peer, id);
  const auto seat = seats_.find(&peer);
  if (seat != seats_.end()) seat->second.job->cancel(seat->second.rank, id);
}

void Registry::forget(net::Peer& peer, const net::CloseInfo& close_info) {
  lobby_.forget(peer, close_info);
  for (Job& each : jobs_) each.rolls().forget(peer);
  const auto node = seats_.extract(&peer);
  if (!node) return;
  const auto [job, rank] = node.mapped();
  job->remove(rank, close_info);
  if (job->present() == 0) jobs_.erase(job);
}

}  // namespace rankwise::coordinator
