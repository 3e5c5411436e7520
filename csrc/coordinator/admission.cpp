#include "coordinator/admission.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/environment.h"
#include "base/text.h"

namespace rankwise::coordinator {
namespace {

/// How long rank 0 keeps its store open to tell late ranks of a conflict or a loss.
constexpr Seconds kLatecomerTime{3};

Failure failure_of(const ExitReport& exit) {
  return {Failure::PeerLost,
          fmt::format("{}, so the group of {} ranks cannot form. Every rank must call "
                      "init_process_group().",
                      exit.what, exit.world_size),
          exit.ranks};
}

std::set<int> ranks_of(const JoinRequest& request) {
  const std::vector<int> listed = request.members().expand(env::kMaxWorldSize);
  std::set<int> ranks(listed.begin(), listed.end());
  if (std::ssize(ranks) != request.world_size || ranks.size() != listed.size()) {
    throw Error("received a malformed list of ranks");
  }
  return ranks;
}

}  // namespace

Failure double_claim(int rank, const Process& first, const Process& second) {
  return {Failure::Rendezvous,
          fmt::format("two processes claim rank {}: ({}) and ({}). Give each its own RANK, and "
                      "each job its own MASTER_PORT.",
                      rank, first.describe(), second.describe()),
          {rank}};
}

Failure disagreement(std::string_view setting, int rank, const Process& process,
                     std::string_view value, int other_rank, const Process& other_process,
                     std::string_view other_value) {
  return {Failure::Rendezvous,
          fmt::format("ranks differ in their {}: {} has {}, and {} has {}", setting,
                      describe_rank(rank, process), value, describe_rank(other_rank, other_process),
                      other_value),
          {std::max(rank, other_rank)}};
}

std::optional<Failure> Admission::find_conflict(const Joiner& joiner) const {
  if (joiner.request.problem || joiners_.empty()) return joiner.request.problem;
  const JoinRequest& request = joiner.request;
  const Joiner& first = joiners_.begin()->second;
  const auto differ = [&](std::string_view setting, std::string_view was, std::string_view is) {
    return disagreement(setting, first.request.rank, first.peer->process(), was, request.rank,
                        joiner.peer->process(), is);
  };
  if (request.version != first.request.version) {
    return differ("rankwise version", first.request.version, request.version);
  }
  if (request.world_size != first.request.world_size) {
    return differ("world size", std::to_string(first.request.world_size),
                  std::to_string(request.world_size));
  }
  if (request.listed.bounds != first.request.listed.bounds) {
    const auto list = [](const JoinRequest& each) {
      return fmt::format("[{}]", fmt::join(each.members().expand(env::kMaxWorldSize), ", "));
    };
    return differ("list of ranks", list(first.request), list(request));
  }
  if (request.backend != first.request.backend) {
    return differ("backend", first.request.backend, request.backend);
  }
  if (request.encrypt != first.request.encrypt) {
    return differ("RANKWISE_ENCRYPT", first.request.encrypt ? "1" : "0",
                  request.encrypt ? "1" : "0");
  }
  if (const auto rival = joiners_.find(request.rank); rival != joiners_.end()) {
    return double_claim(request.rank, rival->second.peer->process(), joiner.peer->process());
  }
  return std::nullopt;
}

void Admission::add(Joiner joiner) {
  // A rank that was told and comes again is making a new attempt.
  if (failed_ && expects_latecomers() && failed_->told.insert(joiner.request.rank).second) {
    joiner.peer->reject(joiner.id, failed_->cause);
    if (std::ssize(failed_->told) >= failed_->world_size) failed_.reset();
    return;
  }
  failed_.reset();
  if (exit_ && exit_->world_size == joiner.request.world_size) {
    joiner.peer->reject(joiner.id, failure_of(*exit_));
    return;
  }
  if (const auto conflict = find_conflict(joiner)) {
    joiner.peer->reject(joiner.id, *conflict);
    fail_attempt(joiner.request.world_size, {joiner.request.rank}, *conflict);
    return;
  }
  const int rank = joiner.request.rank;
  if (!round_) {
    round_.emplace(loop_, ranks_of(joiner.request), [this] {
      round_->reply(encode(start_job_(joiners_)));
      clear();
    });
  }
  if (joiners_.empty() || !joiner.request.job.empty()) representative_ = rank;
  ranks_[joiner.peer] = rank;
  round_->add_waiter(*joiner.peer, joiner.id);
  joiners_.emplace(rank, std::move(joiner));
  round_->arrive(rank);
}

const Joiner* Admission::representative() const {
  return joiners_.empty() ? nullptr : &joiners_.at(representative_);
}

void Admission::report_exit(const ExitReport& exit) {
  if (exit_) return;
  exit_ = exit;
  const Joiner* joiner = representative();
  if (joiner != nullptr && joiner->request.world_size == exit.world_size)
    reject_all(failure_of(exit));
}

void Admission::refuse_duplicate(const Joiner& joiner, const Failure& conflict) {
  joiner.peer->reject(joiner.id, conflict);
  fail_attempt(joiner.request.world_size, {}, conflict);
}

void Admission::fail_attempt(int world_size, std::set<int> told, const Failure& cause) {
  FailedAttempt attempt{cause, world_size, std::move(told), Deadline(kLatecomerTime)};
  for (const auto& [rank, each] : joiners_) {
    attempt.told.insert(rank);
    attempt.world_size = std::max(attempt.world_size, each.request.world_size);
  }
  if (std::ssize(attempt.told) < attempt.world_size) failed_ = std::move(attempt);
  reject_all(cause);
}

JobSnapshot Admission::snapshot() const {
  JobSnapshot snapshot;
  if (joiners_.empty()) return snapshot;
  for (const int rank : ranks_of(representative()->request)) {
    const auto joiner = joiners_.find(rank);
    snapshot.members.push_back(
        joiner == joiners_.end()
            ? JobSnapshot::Member{RankStatus::Missing, {}, rank}
            : JobSnapshot::Member{RankStatus::Joining, joiner->second.peer->process(), rank});
  }
  return snapshot;
}

void Admission::reject_all(const Failure& failure) {
  if (round_) round_->reject(failure);
  clear();
}

void Admission::clear() {
  round_.reset();
  joiners_.clear();
  ranks_.clear();
}

void Admission::cancel(net::Peer& peer, std::uint32_t id) {
  if (!holds(peer)) return;
  const Joiner& joiner = joiners_.at(ranks_.at(&peer));
  if (joiner.id != id) return;
  const std::vector missing(round_->pending().begin(), round_->pending().end());
  reject_all({Failure::Rendezvous,
              fmt::format("{} of {} had not joined when {} stopped waiting. Check that every rank "
                          "was started, with the same MASTER_ADDR and MASTER_PORT.{}",
                          format_ranks(missing), joiner.request.world_size, joiner.describe(),
                          peer.refusals()),
              missing});
}

void Admission::forget(net::Peer& peer, const net::CloseInfo& close_info) {
  if (!holds(peer)) return;
  const int rank = ranks_.at(&peer);
  fail_attempt(joiners_.at(rank).request.world_size, {rank},
               {Failure::PeerLost,
                fmt::format("{} was lost before the group had formed: {}",
                            joiners_.at(rank).describe(), close_info.reason),
                {rank}});
}

}  // namespace rankwise::coordinator
