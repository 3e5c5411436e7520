#include "coordinator/admission.h"

#include <fmt/core.h>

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

std::optional<Failure> Admission::find_conflict(const Guest& guest) const {
  if (guests_.empty()) return std::nullopt;
  const JoinRequest& card = guest.card;
  const Guest& first = guests_.begin()->second;
  const auto differ = [&](std::string_view setting, std::string_view was, std::string_view is) {
    return disagreement(setting, first.card.rank, first.peer->process(), was, card.rank,
                        guest.peer->process(), is);
  };
  if (card.version != first.card.version) {
    return differ("rankwise version", first.card.version, card.version);
  }
  if (card.world_size != first.card.world_size) {
    return differ("world size", std::to_string(first.card.world_size),
                  std::to_string(card.world_size));
  }
  if (card.backend != first.card.backend) {
    return differ("backend", first.card.backend, card.backend);
  }
  if (const auto rival = guests_.find(card.rank); rival != guests_.end()) {
    return double_claim(card.rank, rival->second.peer->process(), guest.peer->process());
  }
  return std::nullopt;
}

std::vector<Admission::Guest> Admission::enter(Guest guest) {
  // A rank that was told and comes again is making a new attempt.
  if (spoiled_ && expects_latecomers() && spoiled_->told.insert(guest.card.rank).second) {
    guest.peer->reject(guest.id, spoiled_->cause);
    if (std::ssize(spoiled_->told) >= spoiled_->world_size) spoiled_.reset();
    return {};
  }
  spoiled_.reset();
  if (exit_ && exit_->world_size == guest.card.world_size) {
    guest.peer->reject(guest.id, failure_of(*exit_));
    return {};
  }
  if (const auto conflict = find_conflict(guest)) {
    guest.peer->reject(guest.id, *conflict);
    spoil(guest.card.world_size, {guest.card.rank}, *conflict);
    return {};
  }
  const int world_size = guest.card.world_size;
  if (guests_.empty() || !guest.card.job.empty()) representative_ = guest.card.rank;
  ranks_[guest.peer] = guest.card.rank;
  guests_.emplace(guest.card.rank, std::move(guest));
  if (std::ssize(guests_) < world_size) return {};

  std::vector<Guest> everyone;
  for (auto& [rank, each] : guests_) everyone.push_back(std::move(each));
  guests_.clear();
  ranks_.clear();
  return everyone;
}

const Admission::Guest* Admission::representative() const {
  return guests_.empty() ? nullptr : &guests_.at(representative_);
}

void Admission::note_exit(const ExitReport& exit) {
  if (exit_) return;
  exit_ = exit;
  const Guest* guest = representative();
  if (guest != nullptr && guest->card.world_size == exit.world_size) reject_all(failure_of(exit));
}

void Admission::refuse_impostor(const Guest& guest, const Failure& conflict) {
  guest.peer->reject(guest.id, conflict);
  spoil(guest.card.world_size, {}, conflict);
}

void Admission::spoil(int world_size, std::set<int> told, const Failure& cause) {
  Spoiled spoiled{cause, world_size, std::move(told), Deadline(kLatecomerTime)};
  for (const auto& [rank, each] : guests_) {
    spoiled.told.insert(rank);
    spoiled.world_size = std::max(spoiled.world_size, each.card.world_size);
  }
  if (std::ssize(spoiled.told) < spoiled.world_size) spoiled_ = std::move(spoiled);
  reject_all(cause);
}

JobSnapshot Admission::census() const {
  JobSnapshot census;
  for (const auto& [rank, guest] : guests_) {
    census.members.resize(guest.card.world_size);
    census.members[rank] = {RankStatus::Joining, guest.peer->process()};
  }
  return census;
}

void Admission::reject_all(const Failure& failure) {
  for (const auto& [rank, guest] : guests_) guest.peer->reject(guest.id, failure);
  guests_.clear();
  ranks_.clear();
}

void Admission::cancel(net::Peer& peer, std::uint32_t id) {
  if (!holds(peer)) return;
  const Guest& guest = guests_.at(ranks_.at(&peer));
  if (guest.id != id) return;
  std::vector<int> missing;
  for (int rank = 0; rank < guest.card.world_size; ++rank) {
    if (!guests_.contains(rank)) missing.push_back(rank);
  }
  reject_all({Failure::Rendezvous,
              fmt::format("{} of {} had not joined when {} stopped waiting. Check that every rank "
                          "was started, with the same MASTER_ADDR and MASTER_PORT.",
                          format_ranks(missing), guest.card.world_size,
                          describe_rank(guest.card.rank, peer.process())),
              missing});
}

void Admission::forget(net::Peer& peer, const net::CloseInfo& close_info) {
  if (!holds(peer)) return;
  const int rank = ranks_.at(&peer);
  spoil(guests_.at(rank).card.world_size, {rank},
        {Failure::PeerLost,
         fmt::format("{} was lost before the group had formed: {}",
                     describe_rank(rank, peer.process()), close_info.reason),
         {rank}});
}

}  // namespace rankwise::coordinator
