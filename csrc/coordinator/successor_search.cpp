#include "coordinator/successor_search.h"

#include <algorithm>
#include <deque>

namespace rankwise::coordinator {

SuccessorSearch::SuccessorSearch(Rejoin request, Contacts contacts, Seconds heartbeat_timeout,
                                 Hooks hooks)
    : request_(std::move(request)),
      contacts_(std::move(contacts)),
      answer_time_(std::clamp(heartbeat_timeout / 4, Seconds{0.1}, Seconds{3})),
      proof_deadline_(request_.proof_time),
      deadline_(heartbeat_timeout),
      hooks_(std::move(hooks)),
      failure_(request_.rosters.no_quorum({request_.member.rank})) {}

SuccessorSearch::Successor SuccessorSearch::run() {
  // Ranks may have met at different standbys, or a partition may heal, so they try more than once.
  for (int pass = 0; pass < 2 || !deadline_.passed(); ++pass) {
    if (auto found = ask_in_turn()) return std::move(*found);
    const Deadline pause(answer_time_ / 8);
    poll_until(pause, [this] { return hooks_.check(), false; });
  }
  failure_.raise();
}

std::optional<SuccessorSearch::Successor> SuccessorSearch::ask_in_turn() {
  for (auto next = contacts_.by_rank.cbegin(); auto found = reach(next);) {
    request_.own = found->rank == request_.member.rank;
    request_.proof_time = proof_deadline_.left();
    try {
      found->process = decode<Process>(
          found->client->call(encode(Topic::Rejoin, request_), Deadline::never(), hooks_.check));
      return found;
    } catch (const TimeoutError& error) {
      failure_ = {Failure::PeerLost, error.what(), error.ranks()};
      break;
    } catch (const AbortedError&) {
      hooks_.check();
    } catch (const net::Client::Disconnected&) {
      hooks_.check();
    }
    if (request_.own) break;
  }
  return std::nullopt;
}

std::optional<SuccessorSearch::Successor> SuccessorSearch::reach(Candidate& next) {
  constexpr std::size_t kMostAtOnce = 32;
  for (std::size_t width = 1; next != contacts_.by_rank.end();) {
    std::deque<std::pair<Candidate, std::shared_ptr<net::Client>>> tried;
    while (tried.size() < width && next != contacts_.by_rank.end()) {
      if (auto client = hooks_.connect(next->second)) tried.emplace_back(next, std::move(client));
      // No rank after this one's own can be chosen before it.
      if ((next++)->first == request_.member.rank) break;
    }
    const bool in_time = poll_until(Deadline(answer_time_), [&] {
      hooks_.check();
      while (!tried.empty() && tried.front().second->close_info()) tried.pop_front();
      return tried.empty() || tried.front().second->is_open();
    });
    for (auto& [candidate, client] : tried) {
      if (!client->is_open()) continue;
      next = std::next(candidate);
      return Successor{std::move(client), candidate->first, {}};
    }
    if (!in_time) width = std::min(4 * width, kMostAtOnce);
  }
  return std::nullopt;
}

}  // namespace rankwise::coordinator
