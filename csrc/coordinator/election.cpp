#include "coordinator/election.h"

#include <algorithm>

#include "base/environment.h"

namespace rankwise::coordinator {
namespace {

/// It stands for the old coordinator among the probes, since that need not be a rank.
constexpr int kOldCoordinator = -1;

Failure ask_another() { return {Failure::Aborted, "this standby is no candidate"}; }

}  // namespace

Election::Election(net::Loop& loop, const Contacts& contacts, Seconds wait,
                   std::function<void(const JobStart&)> take_over)
    : contacts_(contacts),
      wait_(wait),
      take_over_(std::move(take_over)),
      probes_(loop, [this](const std::vector<int>& dead) { on_probes_ended(dead); }),
      timer_(loop, [this] { decide(true); }),
      soon_(loop, [this] { decide(false); }) {}

void Election::add(net::Peer& peer, std::uint32_t id, Rejoin rejoin) {
  const int rank = rejoin.member.rank;
  if (const auto earlier = voters_.extract(rank)) {
    earlier.mapped().peer->reject(earlier.mapped().id, ask_another());
  }
  if (!rosters_) rosters_ = rejoin.rosters;
  rosters_->merge(rejoin.rosters);
  const Rejoin& held =
      voters_.emplace(rank, Voter{&peer, id, std::move(rejoin)}).first->second.rejoin;
  probes_.cancel(rank);
  if (held.own) {
    own_rank_ = rank;
    proof_deadline_ = Deadline(held.proof_time);
    if (held.lost) {
      probes_.start(kOldCoordinator, *held.lost, proof_deadline_);
    } else {
      refused_.insert(kOldCoordinator);
    }
    for (const auto& [other, standby] : contacts_.by_rank) probe(other);
  }
  timer_.start(wait_);
  soon_.start(Seconds{0});
}

void Election::probe(int rank) {
  const auto contact = contacts_.by_rank.find(rank);
  if (!own_rank_ || voters_.contains(rank) || contact == contacts_.by_rank.end()) return;
  probes_.start(rank, contact->second, proof_deadline_);
}

void Election::on_probes_ended(const std::vector<int>& dead) {
  refused_.insert(dead.begin(), dead.end());
  if (refused_.contains(kOldCoordinator)) {
    for (const int rank : refused_) {
      if (rank != kOldCoordinator) rosters_->note_gone(rank);
    }
  }
  decide(false);
}

void Election::forget(const net::Peer& peer) {
  const auto voter =
      std::ranges::find_if(voters_, [&](const auto& each) { return each.second.peer == &peer; });
  if (voter == voters_.end()) return;
  const int rank = voter->first;
  voters_.erase(voter);
  rank == own_rank_ || voters_.empty() ? reject_all(ask_another()) : probe(rank);
}

void Election::refuse_evicted(const Roster& installed) {
  std::erase_if(voters_, [&](const auto& each) {
    const auto& [rank, voter] = each;
    if (installed.members.contains(rank) ||
        installed.version() < voter.rejoin.rosters.list.back().version()) {
      return false;
    }
    voter.peer->reject(voter.id, evicted_error(rank, voter.peer->process()));
    return true;
  });
  if (own_rank_ && !voters_.contains(*own_rank_)) reject_all(ask_another());
}

void Election::decide(bool expired) {
  if (rosters_) refuse_evicted(Roster(rosters_->list.front()));
  if (!own_rank_) {
    if (expired) reject_all(ask_another());
    return;
  }
  // A rank that the last proposal leaves out was being evicted, and has no vote.
  std::set<int> present;
  std::vector<int> missing;
  bool all_accounted_for = true;
  for (const int rank : rosters_->list.back().members.expand(env::kMaxWorldSize)) {
    if (rosters_->is_gone(rank)) {
      if (contacts_.by_rank.contains(rank)) missing.push_back(rank);
    } else if (voters_.contains(rank)) {
      present.insert(rank);
    } else {
      missing.push_back(rank);
      all_accounted_for = false;
    }
  }
  if (!present.contains(*own_rank_)) return reject_all(ask_another());
  if (!all_accounted_for && !expired) return;
  if (!rosters_->is_quorum(present, std::nullopt)) {
    if (!expired && !probes_.empty()) return;
    Failure failure = rosters_->no_quorum(present);
    failure.kind = Failure::Timeout;
    return reject_all(failure);
  }

  const net::Endpoint& own = voters_.at(*own_rank_).rejoin.member.standby;
  JobStart start{{}, own_rank_,         *rosters_, own.is_loopback() ? "" : own.host,
                 {}, std::move(missing)};
  for (auto& [rank, voter] : voters_) {
    if (!present.contains(rank)) {
      voter.peer->reject(voter.id, evicted_error(rank, voter.peer->process()));
      continue;
    }
    start.ranks.emplace(rank, Joiner{voter.peer, voter.id, std::move(voter.rejoin.member)});
    start.groups[rank] = std::move(voter.rejoin.groups);
  }
  clear();
  take_over_(start);
}

void Election::reject_all(const Failure& failure) {
  for (const auto& [rank, voter] : voters_) voter.peer->reject(voter.id, failure);
  clear();
}

void Election::clear() {
  voters_.clear();
  own_rank_.reset();
  rosters_.reset();
  refused_.clear();
  probes_.clear();
}

}  // namespace rankwise::coordinator
