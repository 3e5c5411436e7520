#include "coordinator/standby.h"

#include <algorithm>

#include "base/environment.h"

namespace rankwise::coordinator {
namespace {

/// To listen_on(), any name means all interfaces.
std::string host_to_bind(const std::string& own_address, const StandbyOptions& options) {
  return options.on_all_interfaces ? "all-interfaces" : own_address;
}

}  // namespace

Standby::Standby(net::Loop& loop, Fd listener, const net::Key& key, StandbyOptions options,
                 JoinRequest own, Seconds heartbeat_timeout)
    : loop_(loop),
      options_(std::move(options)),
      own_(std::move(own)),
      coordinator_(loop, false, {}),
      election_(loop, contacts_, election_wait(heartbeat_timeout),
                [this](const JobStart& start) { take_over(start); }),
      server_(loop, std::move(listener), key, kMaxFrameBytes, *this) {}

Fd Standby::listen(const std::string& own_address, const StandbyOptions& options) {
  return net::listen_on({host_to_bind(own_address, options), 0});
}

bool Standby::has_vote() const {
  return !rosters_.list.empty() && rosters_.list.back().members.contains(own_.rank);
}

void Standby::update(RosterUpdate update) {
  if (update.rosters.list.empty()) throw Error("received a malformed roster");
  rosters_ = std::move(update.rosters);
  for (auto& [rank, standby] : update.contacts.by_rank) {
    if (!standby.is_loopback() || own_.standby.is_loopback()) contacts_.by_rank[rank] = standby;
  }
  std::erase_if(contacts_.by_rank, [this](const auto& each) {
    const int rank = each.first;
    if (rosters_.list.back().members.contains(rank)) return rosters_.is_gone(rank);
    return std::ranges::count(rosters_.dying, rank) == 0;
  });
  election_.refuse_evicted(rosters_.list.front());
  update_beacon();
}

void Standby::attach(const JoinRequest& own, const net::Endpoint& coordinator) {
  own_ = own;
  followed_ = coordinator;
  election_.reject_all({Failure::Aborted, "this standby follows another coordinator"});
  update_beacon();
  if (options_.follows) options_.follows(coordinator);
}

void Standby::detach() {
  followed_.reset();
  beacon_.reset();
}

void Standby::retire() {
  retired_ = true;
  detach();
  election_.reject_all({Failure::Aborted, "this standby's rank has left the job"});
}

void Standby::update_beacon() {
  const auto own = contacts_.by_rank.find(own_.rank);
  if (beacon_ || !options_.beacon || !followed_ || own == contacts_.by_rank.end()) return;
  const auto is_neighbour = [&](const auto& each) { return each.second.host == own->second.host; };
  if (std::ranges::find_if(contacts_.by_rank, is_neighbour) != own) return;
  beacon_ = Beacon::open(
      loop_, host_to_bind(own_.standby.host, options_), *options_.beacon,
      {*followed_, options_.key_name, own_.job, rosters_.origin, options_.on_all_interfaces});
}

void Standby::request(net::Peer& peer, std::uint32_t id, std::string_view payload) {
  Reader in(payload);
  const auto topic = in.get<Topic>();
  if (topic == Topic::Rejoin) return rejoin(peer, id, in.get<Rejoin>());
  if (topic == Topic::Keys || topic == Topic::Post || topic == Topic::PostOnDisconnect) {
    throw PeerLostError(
        "the job's store was lost with its keys; this rank has only its coordinator");
  }
  if (topic == Topic::Join) throw RendezvousError("that port belongs to a rank of another job");
  coordinator_.request(peer, id, topic, in);
}

void Standby::rejoin(net::Peer& peer, std::uint32_t id, Rejoin rejoin) {
  const int rank = rejoin.member.rank;
  if (rejoin.rosters.list.empty() || rank < 0 || rank >= env::kMaxWorldSize) {
    throw Error("received a malformed request to rejoin");
  }
  if (retired_ || rosters_.list.empty() || rejoin.rosters.nonce != rosters_.nonce) {
    throw AbortedError("this standby is not in that job");
  }
  if (is_coordinating()) evicted_error(rank, peer.process()).raise();
  election_.add(peer, id, std::move(rejoin));
  election_.refuse_evicted(rosters_.list.front());
}

void Standby::take_over(const JobStart& start) {
  coordinator_.start_job(start);
  for (const auto& [rank, joiner] : start.ranks) {
    joiner.peer->reply(joiner.id, encode(Process::self()));
  }
}

void Standby::notification(net::Peer& peer, std::string_view payload) {
  coordinator_.notification(peer, Reader(payload));
}

void Standby::gone(net::Peer& peer, const net::CloseInfo& close_info) {
  election_.forget(peer);
  coordinator_.forget(peer, close_info);
}

}  // namespace rankwise::coordinator
