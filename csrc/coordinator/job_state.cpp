#include "coordinator/job_state.h"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::coordinator {
namespace {

net::Connection::Payload payload_of(const std::vector<Event>& events) {
  return std::make_shared<const std::string>(encode(events));
}

}  // namespace

JobState::JobState(net::Loop& loop, std::uint64_t number, std::vector<int> members,
                   std::vector<net::Peer*> peers, std::vector<int> hosts, bool rank_0_hosts)
    : loop_(loop),
      number_(number),
      rank_0_hosts_(rank_0_hosts),
      members_(std::move(members)),
      peers_(std::move(peers)),
      processes_(peers_.size()),
      lost_(peers_.size()),
      present_(size()),
      membership_(loop, peers_, std::move(hosts)),
      flush_timer_(loop, [this] { flush(); }) {
  for (const int rank : members_) processes_[rank] = peers_[rank]->process();
}

JobSnapshot JobState::snapshot() const {
  JobSnapshot snapshot{number_, {}};
  for (const int rank : members_) {
    const auto gone = lost_[rank] ? RankStatus::Lost : RankStatus::Left;
    snapshot.members.push_back(
        {is_present(rank) ? RankStatus::Silent : gone, processes_[rank], rank});
  }
  std::ranges::sort(snapshot.members, {}, &JobSnapshot::Member::rank);
  return snapshot;
}

void JobState::notification(int rank, Topic topic, Reader& in) {
  if (topic == Topic::Answer) {
    const auto open = queries_.find(in.get<std::uint32_t>());
    if (open != queries_.end()) open->second.round->arrive(rank, in.get<std::string>());
  } else if (topic == Topic::OptOut) {
    const auto group = in.get<std::string>();
    membership_.opt_out(rank, group, in.get<int>());
  } else if (topic == Topic::PeerMessage) {
    const int receiver = in.get<int>();
    Event event{Event::PeerMessage, {}, {rank}};
    in.read(event.group, event.text);
    if (is_present(receiver)) peers_[receiver]->notify(payload_of({event}));
  } else {
    auto event = in.get<Event>();
    if (topic != Topic::Publish || event.kind > Event::Refused ||
        (event.kind == Event::Failed && !event.failure)) {
      throw Error("received a malformed event");
    }
    event.ranks = {rank};
    broadcast(std::move(event));
  }
}

void JobState::broadcast(Event event) {
  const bool can_wait = event.kind == Event::Left || event.kind == Event::Refused;
  const auto says_the_same = [&](const Event& other) {
    return other.kind == event.kind && other.group == event.group && other.text == event.text &&
           !other.failure && !event.failure;
  };
  if (can_wait && !unsent_.empty() && says_the_same(unsent_.back())) {
    unsent_.back().ranks.push_back(event.ranks.front());
    return;
  }
  unsent_.push_back(std::move(event));
  if (!can_wait) return flush();
  // A flush costs one write for each rank, so a larger job waits longer between flushes.
  if (!flush_timer_.running()) flush_timer_.start(Seconds{20e-6 * present_});
}

void JobState::flush() {
  if (unsent_.empty()) return;
  const auto payload = payload_of(std::exchange(unsent_, {}));
  // The first member comes last. It may host the coordinator, and exit on this event before others
  // have it.
  for (int index = size() - 1; index >= 0; --index) {
    if (const int rank = members_[index]; is_present(rank)) peers_[rank]->notify(payload);
  }
}

void JobState::barrier(int rank, std::uint32_t id, BarrierRequest request) {
  if (request.index < 0 || request.index >= request.count || request.count > size()) {
    throw Error("received a malformed barrier");
  }
  if (!barriers_.contains(request.name)) {
    barriers_.try_emplace(request.name, loop_, Round::first(request.count),
                          [this, name = request.name] {
                            const auto done = barriers_.extract(name);
                            done.mapped().reply(done.mapped().encode_payloads(false));
                          });
  }
  Round& round = barriers_.at(request.name);
  round.add_waiter(*peers_[rank], id, request.index);
  round.arrive(request.index, std::move(request.payload));
}

void JobState::cancel(int rank, std::uint32_t id) {
  for (auto& [name, round] : barriers_) {
    const auto blamed = round.withdraw(*peers_[rank], id);
    if (!blamed) continue;
    peers_[rank]->reject(id, {Failure::Timeout, name, *blamed});
    if (round.payloads().empty()) barriers_.erase(std::string(name));
    return;
  }
}

void JobState::request_view(int rank, std::uint32_t id, const MembershipRequest& request) {
  if (host_lost_) evicted_error(members_[0], process(members_[0])).raise();
  membership_.request_view(rank, id, request);
}

void JobState::query(net::Peer& client, std::uint32_t id, Query query, const std::string& group) {
  if (query > Query::Waits) throw Error("received a malformed query");
  // All ranks may ask these at once, so they share a round. The others need fresh answers.
  const bool is_shared = query == Query::Progress || query == Query::Waits;
  for (auto& [number, open] : queries_) {
    if (is_shared && open.query == query && open.group == group) {
      return open.round->add_waiter(client, id);
    }
  }
  const std::uint32_t number = ++last_query_;
  const auto payload = payload_of({{Event::Query, group, {}, {}, encode(number, query)}});
  std::set<int> asked;
  for (const int rank : members_) {
    if (!is_present(rank)) continue;
    asked.insert(rank);
    peers_[rank]->notify(payload);
  }
  OpenQuery& open = queries_[number];
  open.query = query;
  open.group = group;
  open.round.emplace(loop_, std::move(asked), [this, number, is_shared] {
    const auto done = queries_.extract(number);
    done.mapped().round->reply(done.mapped().round->encode_payloads(!is_shared));
  });
  open.round->add_waiter(client, id);
  open.round->limit(query_timeout(query));
}

void JobState::forget_queries(const net::Peer& client) {
  for (auto& [number, open] : queries_) open.round->remove_waiters(client);
}

void JobState::remove(int rank, const net::CloseInfo& close_info) {
  net::Peer* const peer = std::exchange(peers_[rank], nullptr);
  --present_;
  lost_[rank] = !close_info.goodbye;
  for (auto& [name, round] : barriers_) round.remove_waiters(*peer);
  membership_.remove_waiters(*peer);
  if (close_info.evicted && rank_0_hosts_) {
    const Failure failure = evicted_error(members_[0], process(members_[0]));
    if (!std::exchange(host_lost_, true)) broadcast({Event::RankLost, "", {members_[0]}, failure});
    membership_.reject_all(failure);
  } else if (!close_info.goodbye) {
    const std::string message =
        fmt::format("{} was lost: {}", describe_rank(rank, processes_[rank]), close_info.reason);
    broadcast({Event::RankLost, "", {rank}, Failure{Failure::PeerLost, message, {rank}}});
  }
  // A round that finishes is erased, so the iterator moves on first.
  for (auto next = queries_.begin(); next != queries_.end();) {
    Round& round = *(next++)->second.round;
    if (round.pending().contains(rank)) round.drop(rank);
  }
  membership_.remove(rank);
}

}  // namespace rankwise::coordinator
