#include "group/status_responder.h"

namespace rankwise::group {
namespace {

/// All ranks' answers travel in one frame, so those of a large job are shorter.
std::size_t share_of_calls(const store::JobInfo& job_info) {
  constexpr std::size_t kCallsOfAllRanks = 200'000;
  std::size_t ranks = 0;
  for (const store::HostRun& run : job_info.layout) ranks += run.ranks;
  return std::max<std::size_t>(kCallsOfAllRanks / ranks, 4);
}

}  // namespace

StatusResponder::StatusResponder(const Health& health, const FlightRecorder& recorder, const std::atomic<bool>& replaced,
                 std::shared_ptr<store::CoordinatorClient> coordinator)
    : health_(health),
      recorder_(recorder),
      replaced_(replaced),
      most_calls_(share_of_calls(coordinator->job_info())),
      coordinator_(std::move(coordinator)) {
  coordinator_->subscribe(*this);
}

void StatusResponder::leave() {
  if (const auto coordinator = std::move(coordinator_)) coordinator->unsubscribe(*this);
}

GroupStatus StatusResponder::status(bool brief) const {
  const Identity& group = health_.identity();
  return {group.id, health_.failed() ? health_.failure().message : "", replaced_,
          recorder_.read(group.global_ranks, brief)};
}

std::string StatusResponder::answer(store::Query query, const std::string& /*group*/) const {
  if (query != store::Query::Status && query != store::Query::History) return {};
  GroupStatus group = status(query == store::Query::Status);
  if (group.calls.size() > most_calls_) {
    group.calls.erase(group.calls.begin(), group.calls.end() - most_calls_);
  }
  return store::encode_status(group);
}

}  // namespace rankwise::group
