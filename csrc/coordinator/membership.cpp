#include "coordinator/membership.h"

#include <fmt/format.h>

namespace rankwise::coordinator {

void Membership::request_view(int rank, std::uint32_t id, const MembershipRequest& request) {
  const Seconds timeout = checked_timeout(request.timeout);
  GroupState& group = groups_[request.group];
  const bool in_time = request.epoch == group.epoch && !group.opted_out.contains(rank);
  if (in_time && !group.round) open_round(group, request);
  if (!in_time || !group.round->pending().contains(rank)) {
    throw PeerLostError(
        fmt::format("{} is refused: it had not called shrink() on group \"{}\" in time, and the "
                    "other ranks have gone on without it",
                    describe_rank(rank, peers_[rank]->process()), request.group),
        {rank});
  }
  group.round->add_waiter(*peers_[rank], id);
  group.round->limit(timeout);
  if (!group.error) group.error = request.error;
  group.round->arrive(rank);
}

void Membership::open_round(GroupState& group, const MembershipRequest& request) {
  group.candidates = request.members.expand(static_cast<int>(peers_.size()));
  std::erase_if(group.candidates, [&](int rank) {
    return peers_[rank] == nullptr || group.opted_out.contains(rank);
  });
  group.error.reset();
  group.round.emplace(loop_, std::set(group.candidates.begin(), group.candidates.end()),
                      [this, &group] { decide(group); });
}

void Membership::decide(GroupState& group) const {
  const Round& round = *group.round;
  std::erase_if(group.candidates, [&](int rank) { return !round.payloads().contains(rank); });
  // If the ranks that asked are gone themselves, the others may still ask for this view.
  if (!group.candidates.empty()) ++group.epoch;
  round.reply(encode(MembershipResult{View::of(group.epoch, group.candidates, hosts_),
                                      {round.pending().begin(), round.pending().end()},
                                      group.error}));
  group.round.reset();
}

void Membership::opt_out(int rank, const std::string& group, int size) {
  GroupState& state = groups_[group];
  state.opted_out.insert(rank);
  if (state.round) {
    state.round->remove_waiters(*peers_[rank]);
    state.round->drop(rank);
  }
  if (std::ssize(state.opted_out) >= size) groups_.erase(group);
}

void Membership::remove_waiters(const net::Peer& peer) {
  for (auto& [name, group] : groups_) {
    if (group.round) group.round->remove_waiters(peer);
  }
}

void Membership::remove(int rank) {
  for (auto& [name, group] : groups_) {
    if (group.round) group.round->drop(rank);
  }
}

void Membership::reject_all(const Failure& failure) {
  for (auto& [name, group] : groups_) {
    if (group.round) group.round->reject(failure);
    group.round.reset();
  }
}

}  // namespace rankwise::coordinator
