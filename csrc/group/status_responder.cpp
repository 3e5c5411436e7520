#include "group/status_responder.h"

namespace rankwise::group {
namespace {

/// All ranks' answers travel in one frame, so those of a large job are shorter.
std::size_t share_of_calls(const store::Roster& roster) {
  constexpr std::size_t kCallsOfAllRanks = 200'000;
  std::size_t ranks = 0;
  for (const store::HostRun& run : roster.layout) ranks += run.ranks;
  return std::max<std::size_t>(kCallsOfAllRanks / ranks, 4);
}

}  // namespace

Witness::Witness(const Health& health, const Journal& journal, const std::atomic<bool>& replaced,
                 std::shared_ptr<store::Membership> membership)
    : health_(health),
      journal_(journal),
      replaced_(replaced),
      most_calls_(share_of_calls(membership->roster())),
      membership_(std::move(membership)) {
  membership_->subscribe(*this);
}

void Witness::leave() {
  if (const auto membership = std::move(membership_)) membership->unsubscribe(*this);
}

GroupStatus Witness::status(bool brief) const {
  const Identity& group = health_.identity();
  return {group.id, health_.failed() ? health_.failure().message : "", replaced_,
          journal_.read(group.global_ranks, brief)};
}

std::string Witness::answer(store::Question question, const std::string& /*group*/) const {
  if (question != store::Question::Status && question != store::Question::History) return {};
  GroupStatus group = status(question == store::Question::Status);
  if (group.calls.size() > most_calls_) {
    group.calls.erase(group.calls.begin(), group.calls.end() - most_calls_);
  }
  return store::encode_status(group);
}

}  // namespace rankwise::group
