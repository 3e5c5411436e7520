#include "coordinator/job_state.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"

namespace rankwise::coordinator {
namespace {

/// Ranks that were started by other means than the rest may lack the job's id.
JoinRequest settings_of(const JobStart& start) {
  const auto has_id = [](const auto& each) { return !each.second.request.job.empty(); };
  const auto found = std::ranges::find_if(start.ranks, has_id);
  return (found != start.ranks.end() ? found : start.ranks.begin())->second.request;
}

MemberTable table_of(const JobStart& start) {
  MemberTable table(start.host_rank, start.store_address);
  for (const auto& [rank, joiner] : start.ranks) table.add(rank, *joiner.peer, joiner.request);
  return table;
}

}  // namespace

JobState::JobState(net::Loop& loop, std::uint64_t number, const JobStart& start)
    : loop_(loop),
      number_(number),
      settings_(settings_of(start)),
      members_(table_of(start)),
      quorum_(loop, members_, start.rosters,
              {[this] { membership_.decide_due(); },
               [this](const Failure& failure) { end(Event::Dismissed, failure); }}),
      waiting_(members_, quorum_, settings_),
      membership_(loop, members_, quorum_, waiting_),
      flush_timer_(loop, [this] { flush(); }) {
  membership_.inherit(start.groups);
  for (const int rank : start.missing) {
    const auto message = fmt::format("rank {} was lost while the job's coordinator moved", rank);
    unsent_.push_back({Event::RankLost, "", {rank}, Failure{Failure::PeerLost, message, {rank}}});
  }
  flush();
  quorum_.start();
}

JobInfo JobState::info() const {
  return {quorum_.rosters().nonce,
          members_.view_of(0, settings_.members().expand(env::kMaxWorldSize)), members_.host_rank(),
          Process::self(), members_.store_address()};
}

JobSnapshot JobState::snapshot() const {
  JobSnapshot snapshot{number_, {}};
  for (const auto& [rank, member] : members_.all()) {
    const auto gone = member.lost ? RankStatus::Lost : RankStatus::Left;
    snapshot.members.push_back(
        {member.peer != nullptr ? RankStatus::Silent : gone, member.process, rank});
  }
  return snapshot;
}

void JobState::notification(int rank, Topic topic, Reader& in) {
  if (topic == Topic::Answer) {
    const auto open = queries_.find(in.get<std::uint32_t>());
    if (open != queries_.end()) open->second.round->arrive(rank, in.get<std::string>());
  } else if (topic == Topic::OptOut) {
    const auto group = in.get<std::string>();
    membership_.opt_out(rank, group, in.get<RankRuns>());
  } else if (topic == Topic::Acknowledge) {
    quorum_.acknowledge(rank, in.get<std::uint32_t>());
  } else if (topic == Topic::PeerMessage) {
    const int receiver = in.get<int>();
    Event event{Event::PeerMessage, {}, {rank}};
    in.read(event.group, event.text);
    members_.send(receiver, event);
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
  if (!flush_timer_.running()) flush_timer_.start(Seconds{20e-6 * members_.present()});
}

void JobState::flush() {
  if (!unsent_.empty()) members_.send_to_all(std::exchange(unsent_, {}));
}

void JobState::barrier(int rank, std::uint32_t id, BarrierRequest request) {
  if (request.index < 0 || request.index >= request.count ||
      request.count > quorum_.rosters().next_rank) {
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
  round.add_waiter(*members_.peer(rank), id, request.index);
  round.arrive(request.index, std::move(request.payload));
}

void JobState::cancel(net::Peer& peer, std::uint32_t id) {
  waiting_.cancel(peer, id);
  for (auto& [name, round] : barriers_) {
    const auto blamed = round.withdraw(peer, id);
    if (!blamed) continue;
    peer.reject(id, {Failure::Timeout, name, *blamed});
    if (!round.has_waiters()) barriers_.erase(std::string(name));
    return;
  }
}

void JobState::request_view(int rank, std::uint32_t id, const MembershipRequest& request) {
  // Otherwise the rank has been told to disconnect, which ends its wait.
  if (!ended_) membership_.request_view(rank, id, request);
}

void JobState::query(net::Peer& client, std::uint32_t id, Query query, const std::string& group) {
  if (query > Query::Waits) throw Error("received a malformed query");
  // All ranks may ask these at once, so they share a round. The others need fresh answers.
  const bool is_shared = query == Query::Progress || query >= Query::UserLine;
  for (auto& [number, open] : queries_) {
    if (is_shared && open.query == query && open.group == group) {
      return open.round->add_waiter(client, id);
    }
  }
  const std::uint32_t number = ++last_query_;
  members_.send_to_all({{Event::Query, group, {}, {}, encode(number, query)}});
  std::set<int> asked;
  for (const auto& [rank, member] : members_.all()) {
    if (member.peer != nullptr) asked.insert(asked.end(), rank);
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

void JobState::forget(const net::Peer& peer, const net::CloseInfo& close_info) {
  for (auto& [number, open] : queries_) open.round->remove_waiters(peer);
  waiting_.forget(peer);
  if (const auto rank = members_.rank_of(peer)) remove(*rank, peer, close_info);
  if (members_.present() > 0) return;
  waiting_.reject_all({Failure::Rendezvous, "the job ended before it admitted this process"});
}

void JobState::remove(int rank, const net::Peer& peer, const net::CloseInfo& close_info) {
  members_.remove(rank, !close_info.goodbye);
  for (auto& [name, round] : barriers_) round.remove_waiters(peer);
  std::erase_if(barriers_, [](const auto& each) { return !each.second.has_waiters(); });
  membership_.remove(rank, peer);
  if (close_info.evicted) {
    step_down();
  } else if (!close_info.goodbye && !ended_) {
    const std::string message =
        fmt::format("{} was lost: {}", describe_rank(rank, peer.process()), close_info.reason);
    broadcast({Event::RankLost, "", {rank}, Failure{Failure::PeerLost, message, {rank}}});
  }
  // A round that finishes is erased, so the iterator moves on first.
  for (auto next = queries_.begin(); next != queries_.end();) {
    Round& round = *(next++)->second.round;
    if (round.pending().contains(rank)) round.drop(rank);
  }
  if (members_.present() == 0) return;
  quorum_.remove(rank, close_info);
  membership_.end_complete_rounds();
}

/// A rank has given up on this process, which was stopped, and so will the others.
void JobState::step_down() {
  const auto host = members_.host_rank();
  end(Event::CoordinatorLost,
      host ? evicted_error(*host, Process::self())
           : Failure{
                 Failure::PeerLost,
                 fmt::format("the job's store ({}) was declared lost, because it was stopped for "
                             "longer than RANKWISE_HEARTBEAT_TIMEOUT",
                             Process::self().describe())});
}

void JobState::end(Event::Kind tell, const Failure& failure) {
  if (std::exchange(ended_, true)) return;
  quorum_.stop();
  flush();
  members_.send_to_all({{tell, "", {}, failure}});
  waiting_.reject_all({Failure::PeerLost, "the job's coordinator has stepped down"});
}

void JobState::hand_over() {
  for (const auto& [rank, member] : members_.all()) {
    if (member.peer == nullptr || quorum_.has_vote(rank)) continue;
    const auto message = fmt::format("{} had not finished joining when the job's coordinator moved",
                                     describe_rank(rank, member.process));
    broadcast({Event::RankLost, "", {rank}, Failure{Failure::PeerLost, message, {rank}}});
  }
  quorum_.hand_over();
}

bool JobState::is_handing_over() {
  flush();
  return quorum_.is_handing_over();
}

}  // namespace rankwise::coordinator
