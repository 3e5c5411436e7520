#include "coordinator/quorum.h"

#include <algorithm>

namespace rankwise::coordinator {
namespace {

constexpr Seconds kRetryTime{0.01};

RankRuns runs_of(const std::set<int>& ranks) {
  return RankRuns::of(std::vector(ranks.begin(), ranks.end()));
}

}  // namespace

Quorum::Quorum(net::Loop& loop, const MemberTable& members, Rosters rosters, Events events)
    : members_(members),
      events_(std::move(events)),
      enabled_(std::ranges::all_of(members.all(),
                                   [](const auto& each) { return each.second.standby.port != 0; })),
      term_(rosters.list.empty() ? 0 : rosters.list.back().term + 1),
      rosters_(std::move(rosters)),
      probes_(loop, [this](const std::vector<int>& dead) { on_probes_ended(dead); }),
      later_(loop, [this] { propose(); }) {
  for (const auto& [rank, member] : members.all()) voters_.insert(voters_.end(), rank);
  rosters_.dying.clear();
  rosters_.next_rank = std::max(rosters_.next_rank, *voters_.rbegin() + 1);
  if (rosters_.list.empty()) rosters_.list = {{term_, number_, runs_of(voters_)}};
}

void Quorum::start() { term_ == 0 ? send(true) : propose(true); }

void Quorum::send(bool with_contacts) const {
  if (!enabled_ || stopped_) return;
  RosterUpdate update{rosters_, with_contacts ? members_.contacts() : Contacts{},
                      members_.store_address(), hands_over_};
  update.rosters.dying = probes_.ranks();
  if (proposal_) update.rosters.list.push_back(*proposal_);
  members_.send_to_all({{Event::Roster, "", {}, {}, encode(update)}});
}

void Quorum::propose(bool with_contacts) {
  if (!enabled_ || stopped_) return;
  owes_contacts_ |= with_contacts;
  undecided_ = true;
  if (!rosters_.is_quorum(voters_, term_)) {
    if (probes_.empty()) events_.lost(rosters_.no_quorum(voters_));
    return;
  }
  // If this host is being cut off, its connections time out one after another. A proposal for each
  // would rob the ranks that it leaves out of their votes, should they get together elsewhere.
  std::set<int> responsive = voters_;
  std::erase_if(responsive, [this](int rank) { return !members_.peer(rank)->is_responsive(); });
  if (!rosters_.is_quorum(responsive, term_)) return later_.start(kRetryTime);
  undecided_ = false;
  proposal_ = {term_, ++number_, runs_of(voters_)};
  acknowledged_.clear();
  send(std::exchange(owes_contacts_, false));
}

bool Quorum::enroll(const std::vector<int>& ranks) {
  const std::size_t before = voters_.size();
  voters_.insert(ranks.begin(), ranks.end());
  if (voters_.size() == before) return false;
  propose(true);
  return true;
}

void Quorum::remove(int rank, const net::CloseInfo& close_info) {
  if (voters_.erase(rank) == 0 || !enabled_ || stopped_) return;
  acknowledged_.erase(rank);
  if (close_info.goodbye) {
    rosters_.note_gone(rank);
    // At the end of a job all ranks leave, and a proposal for each would cost n² messages.
    if (!later_.running()) later_.start(Seconds{1});
    return undecided_ ? propose() : install_if_complete();
  }
  const MemberTable::Member& member = members_.at(rank);
  // A rank that gives up on the coordinator says so first, and on one host that word cannot be
  // lost.
  const bool is_near = member.standby.host == member.reached_address ||
                       net::Endpoint{member.reached_address}.is_loopback();
  const bool can_probe = is_near || (close_info.timely && !member.standby.is_loopback());
  if (close_info.closed && can_probe) {
    probes_.start(rank, member.standby, Deadline(proof_time(close_info.heartbeat_timeout)));
  }
  propose();
}

void Quorum::on_probes_ended(const std::vector<int>& dead) {
  for (const int rank : dead) rosters_.note_gone(rank);
  if (undecided_) return propose();
  refresh();
  events_.acknowledged();
}

void Quorum::acknowledge(int rank, std::uint32_t number) {
  if (!proposal_ || number != proposal_->number || !voters_.contains(rank)) return;
  acknowledged_.insert(rank);
  install_if_complete();
}

void Quorum::install_if_complete() {
  if (!proposal_ || undecided_ || stopped_) return;
  if (acknowledged_.size() == voters_.size()) {
    rosters_.list = {*std::exchange(proposal_, std::nullopt)};
    std::erase_if(rosters_.gone,
                  [&](int rank) { return !rosters_.list[0].members.contains(rank); });
    probes_.clear();
    send(false);
  }
  events_.acknowledged();
}

bool Quorum::confirmed() const {
  if (stopped_ || undecided_) return false;
  if (!proposal_) return true;
  Rosters all = rosters_;
  all.list.push_back(*proposal_);
  return all.is_quorum(acknowledged_, term_);
}

void Quorum::hand_over() {
  hands_over_ = true;
  propose();
}

}  // namespace rankwise::coordinator
