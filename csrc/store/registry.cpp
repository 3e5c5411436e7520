#include "store/registry.h"

#include "base/environment.h"

namespace rankwise::store {

void Registry::join(net::Peer& peer, std::uint32_t id, const Card& card) {
  if (card.rank < 0 || card.rank >= card.world_size || card.world_size > env::kMaxWorldSize ||
      seats_.contains(&peer) || lobby_.holds(peer)) {
    throw Error("received a malformed request to join");
  }
  if (rank_0_hosts_ && card.rank == 0 && peer.process() != self_) {
    Failure conflict = double_claim(0, self_, peer.process());
    if (!jobs_.empty()) conflict.raise();
    return lobby_.refuse({&peer, id, card}, conflict);
  }
  refuse_intruder(peer, card);
  if (const auto guests = lobby_.enter({&peer, id, card}); !guests.empty()) start_job(guests);
}

/// A process that comes too late for a running job would otherwise wait out its timeout for the
/// next one. A member that forms another group is no intruder, nor is the successor of one who
/// left.
void Registry::refuse_intruder(const net::Peer& peer, const Card& card) const {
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

void Registry::start_job(const std::vector<Lobby::Guest>& guests) {
  Roster roster{net::make_secret(), {}, rank_0_hosts_, self_};
  std::unordered_map<std::string, int> hosts;
  std::vector<net::Peer*> members;
  for (const Lobby::Guest& guest : guests) {
    const int host = hosts.emplace(guest.card.host, hosts.size()).first->second;
    if (roster.layout.empty() || roster.layout.back().host != host) roster.layout.push_back({host});
    ++roster.layout.back().ranks;
    members.push_back(guest.peer);
  }
  const auto job = jobs_.emplace(jobs_.end(), loop_, std::move(members));
  const auto payload = std::make_shared<const std::string>(encode(roster));
  for (const Lobby::Guest& guest : guests) {
    seats_.emplace(guest.peer, Seat{job, guest.card.rank});
    guest.peer->reply(guest.id, payload);
  }
}

const Registry::Seat& Registry::seat_of(net::Peer& peer) const {
  const auto seat = seats_.find(&peer);
  if (seat == seats_.end()) throw Error("this client has not joined a group");
  return seat->second;
}

void Registry::attend(net::Peer& peer, std::uint32_t id, Attendance attendance) {
  const Seat& seat = seat_of(peer);
  seat.job->attend(seat.rank, id, std::move(attendance));
}

std::vector<Process> Registry::identify(net::Peer& peer, const std::vector<int>& ranks) const {
  std::vector<Process> processes;
  processes.reserve(ranks.size());
  for (const int rank : ranks) processes.push_back(seat_of(peer).job->process(rank));
  return processes;
}

void Registry::relay(net::Peer& peer, Notice notice) {
  const Seat& seat = seat_of(peer);
  seat.job->relay(seat.rank, std::move(notice));
}

void Registry::cancel(net::Peer& peer, std::uint32_t id) {
  lobby_.cancel(peer, id);
  const auto seat = seats_.find(&peer);
  if (seat != seats_.end()) seat->second.job->cancel(seat->second.rank, id);
}

void Registry::forget(net::Peer& peer, const net::Ending& ending) {
  lobby_.forget(peer, ending);
  const auto node = seats_.extract(&peer);
  if (!node) return;
  const auto [job, rank] = node.mapped();
  job->remove(rank, ending);
  if (job->present() == 0) jobs_.erase(job);
}

}  // namespace rankwise::store
