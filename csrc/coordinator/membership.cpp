#include "coordinator/membership.h"

#include <fmt/format.h>

namespace rankwise::coordinator {
namespace {

/// A rank that takes longer is stopped, and must not hold up a grow() that it has no part in.
constexpr Seconds kInstallTime{1};

}  // namespace

void Membership::inherit(const std::map<int, std::vector<GroupRecord>>& records) {
  std::set<std::string> formed;
  for (const auto& [rank, groups] : records) {
    for (const GroupRecord& record : groups) {
      GroupState& group = groups_[record.id];
      if (record.held) group.remaining.insert(rank);
      if (record.formed || record.last) formed.insert(record.id);
      if (!record.last || record.last->view.epoch <= group.epoch) continue;
      group.epoch = record.last->view.epoch;
      group.inherited = record.last;
    }
  }
  std::erase_if(groups_, [&](const auto& each) {
    return each.second.remaining.empty() || !formed.contains(each.first);
  });
}

Membership::GroupState& Membership::state_of(const std::string& group, const RankRuns& members) {
  if (const auto known = groups_.find(group); known != groups_.end()) return known->second;
  std::vector<int> ranks = members.expand(quorum_.rosters().next_rank);
  std::erase_if(ranks, [this](int rank) { return members_.peer(rank) == nullptr; });
  GroupState& state = groups_[group];
  state.remaining = {ranks.begin(), ranks.end()};
  return state;
}

void Membership::request_view(int rank, std::uint32_t id, const MembershipRequest& request) {
  const Seconds timeout = checked_timeout(request.timeout);
  checked_timeout(request.newcomer_timeout);
  GroupState& group = state_of(request.group, request.members);
  net::Peer& peer = *members_.peer(rank);
  if (const auto& last = group.inherited;
      last && last->view.epoch == request.epoch + 1 && last->view.members.contains(rank)) {
    members_.send(rank, {Event::View, request.group, {}, {}, encode(*last)});
    return peer.reply(id, encode(*last));
  }
  const bool in_time = request.epoch == group.epoch && group.remaining.contains(rank) &&
                       request.members.contains(rank);
  if (in_time && !group.open) open_round(group, request);
  if (!in_time || group.open->is_over || !group.open->round->pending().contains(rank)) {
    throw PeerLostError(
        fmt::format("{} is refused: it did not come in time to change the members of group \"{}\", "
                    "and the other ranks have gone on without it",
                    describe_rank(rank, peer.process()), request.group),
        {rank});
  }
  Round& round = *group.open->round;
  round.add_waiter(peer, id);
  round.limit(timeout);
  if (!group.open->error) group.open->error = request.error;
  Seconds& for_newcomers = group.open->newcomer_timeout;
  for_newcomers = std::min(for_newcomers, request.newcomer_timeout);
  // The newcomers have the highest ranks, so the first voter among the others is found at once.
  const auto is_awaited_voter = [&](int other) { return other != rank && quorum_.has_vote(other); };
  if (std::ranges::none_of(round.pending(), is_awaited_voter)) round.limit(for_newcomers);
  round.arrive(rank);
}

void Membership::open_round(GroupState& group, const MembershipRequest& request) {
  std::vector<int> candidates = request.members.expand(quorum_.rosters().next_rank);
  group.open = std::make_unique<OpenRound>();
  OpenRound& open = *group.open;
  open.asked_for = candidates.size();
  open.newcomers = request.newcomers;
  std::erase_if(candidates, [&](int rank) { return !group.remaining.contains(rank); });
  open.round.emplace(loop_, std::set(candidates.begin(), candidates.end()),
                     [this, &open] { close_round(open); });
  open.candidates = std::move(candidates);
}

void Membership::close_round(OpenRound& open) {
  if (quorum_.hands_over()) return;  // The ranks will ask the next coordinator.
  if (!std::exchange(open.is_over, true)) {
    const Round& round = *open.round;
    // The late ranks may be cut off, and may be the majority.
    if (!round.pending().empty()) {
      quorum_.propose();
    } else if (open.newcomers == MembershipRequest::Enroll && !open.error &&
               round.payloads().size() == open.asked_for) {
      if (quorum_.enroll(open.candidates)) {
        open.install_timer.emplace(loop_, [this] { decide_due(); }).start(kInstallTime);
      }
    }
  }
  decide_due();
}

void Membership::decide_due() {
  if (quorum_.hands_over()) return;
  for (auto& [id, group] : groups_) {
    if (!group.open || !group.open->is_over) continue;
    const bool waits = group.open->install_timer && group.open->install_timer->running();
    if (waits ? quorum_.installed() : quorum_.confirmed()) decide(id, group);
  }
}

void Membership::decide(const std::string& id, GroupState& group) {
  OpenRound& open = *group.open;
  const Round& round = *open.round;
  std::vector<int> ranks = open.candidates;
  std::erase_if(ranks, [&](int rank) { return !round.payloads().contains(rank); });
  // If the ranks that asked are gone themselves, the others may still ask for this view.
  if (!ranks.empty()) {
    ++group.epoch;
    if (open.newcomers == MembershipRequest::Admit && ranks.size() == open.asked_for) {
      waiting_.admit(id, group.epoch, ranks);
      group.remaining.insert(ranks.begin(), ranks.end());
    }
    const std::string result =
        encode(MembershipResult{members_.view_of(group.epoch, ranks),
                                {round.pending().begin(), round.pending().end()},
                                open.error,
                                quorum_.term()});
    // A rank's network thread records this, even if the rank is late or has not woken yet.
    for (const int rank : open.candidates) members_.send(rank, {Event::View, id, {}, {}, result});
    round.reply(result);
  }
  group.open.reset();
}

void Membership::opt_out(int rank, const std::string& group, const RankRuns& members) {
  GroupState& state = state_of(group, members);
  state.remaining.erase(rank);
  if (state.open) {
    state.open->round->remove_waiters(*members_.peer(rank));
    state.open->round->drop(rank);
  }
  if (state.remaining.empty()) groups_.erase(group);
}

void Membership::remove(int rank, const net::Peer& peer) {
  for (auto& [id, group] : groups_) {
    group.remaining.erase(rank);
    if (!group.open) continue;
    group.open->round->remove_waiters(peer);
    group.open->round->exclude(rank);
  }
  std::erase_if(groups_, [](const auto& each) { return each.second.remaining.empty(); });
}

void Membership::end_complete_rounds() {
  for (auto& [id, group] : groups_) {
    if (group.open && group.open->round->pending().empty()) close_round(*group.open);
  }
}

}  // namespace rankwise::coordinator
