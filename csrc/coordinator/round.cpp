#include "coordinator/round.h"

#include <fmt/core.h>

#include <algorithm>

namespace rankwise::coordinator {

void Musters::attend(int rank, std::uint32_t id, const MembershipRequest& muster) {
  Standing& standing = groups_[muster.group];
  const bool in_time = muster.round == standing.decided + 1 && !standing.excused.contains(rank);
  if (in_time && !standing.round) open(standing, muster);
  if (!in_time || standing.round->awaited.erase(rank) == 0) {
    throw PeerLostError(
        fmt::format("{} is refused: it had not called shrink() on group \"{}\" in time, and the "
                    "other ranks have gone on without it",
                    describe_rank(rank, members_[rank]->process()), muster.group),
        {rank});
  }
  Round& round = *standing.round;
  round.attendees[rank] = id;
  if (!round.verdict.trouble) round.verdict.trouble = muster.trouble;
  if (round.awaited.empty()) return decide(standing);
  if (!round.deadline || muster.timeout < round.deadline->left()) {
    round.deadline = Deadline(muster.timeout);
    round.timer->start(round.deadline->left());
  }
}

void Musters::open(Standing& standing, const MembershipRequest& muster) {
  const std::vector<int> ranks = muster.ranks.expand(static_cast<int>(members_.size()));
  Round& round = standing.round.emplace();
  round.timer.emplace(loop_, [this, &standing] { decide(standing); });
  for (const int rank : ranks) {
    if (members_[rank] != nullptr && !standing.excused.contains(rank)) {
      round.awaited.insert(rank);
    } else {
      round.verdict.gone.push_back(rank);
    }
  }
}

void Musters::strike(Standing& standing, int rank) {
  if (!standing.round) return;
  Round& round = *standing.round;
  if (round.awaited.erase(rank) + round.attendees.erase(rank) == 0) return;
  round.verdict.gone.push_back(rank);
  if (round.awaited.empty()) decide(standing);
}

void Musters::decide(Standing& standing) {
  Round& round = *standing.round;
  // If those who asked are gone themselves, nobody has gone on without the others.
  if (!round.attendees.empty()) ++standing.decided;
  round.verdict.late.assign(round.awaited.begin(), round.awaited.end());
  const auto payload = std::make_shared<const std::string>(encode(round.verdict));
  for (const auto& [rank, id] : round.attendees) members_[rank]->reply(id, payload);
  standing.round.reset();
}

void Musters::excuse(int rank, const std::string& group, int size) {
  Standing& standing = groups_[group];
  standing.excused.insert(rank);
  strike(standing, rank);
  if (std::ssize(standing.excused) >= size) groups_.erase(group);
}

void Musters::remove(int rank) {
  for (auto& [group, standing] : groups_) strike(standing, rank);
}

void Musters::refuse_all(const Failure& failure) {
  for (auto& [group, standing] : groups_) {
    if (!standing.round) continue;
    for (const auto& [rank, id] : standing.round->attendees) {
      if (members_[rank] != nullptr) members_[rank]->reject(id, failure);
    }
    standing.round.reset();
  }
}

}  // namespace rankwise::coordinator
