#include "group/group_client.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/hooks.h"
#include "base/text.h"

namespace rankwise::group {

GroupClient::GroupClient(Identity identity, coordinator::ClientPtr coordinator,
                         std::weak_ptr<coordinator::CoordinatorClient> world)
    : identity_(std::move(identity)),
      coordinator_(std::move(coordinator)),
      world_(std::move(world)) {
  for (int rank = 0; rank < identity_.size(); ++rank) ranks_[identity_.global_ranks[rank]] = rank;
}

std::optional<int> GroupClient::rank_of(int global_rank) const {
  const auto found = ranks_.find(global_rank);
  return found != ranks_.end() ? std::optional(found->second) : std::nullopt;
}

coordinator::ClientPtr GroupClient::coordinator() const {
  const std::lock_guard lock(mutex_);
  return coordinator_;
}

void GroupClient::disconnect() {
  const std::lock_guard lock(mutex_);
  coordinator_.reset();
}

void GroupClient::publish(Event::Kind kind, std::optional<Failure> failure,
                          std::string text) const {
  if (const auto client = coordinator())
    client->publish({kind, identity_.id, {}, std::move(failure), std::move(text)});
}

coordinator::Payloads GroupClient::query(Query query) const {
  const auto client = coordinator();
  if (!client) return {};
  // A chain of waits may lead to ranks and groups that only the larger job knows.
  if (const auto world = world_coordinator(); world && query == Query::Waits) {
    if (auto answers = world->query(query); !answers.empty()) return answers;
  }
  const bool is_about_this_group = query == Query::Progress || query == Query::UserLine;
  return client->query(query, is_about_this_group ? identity_.id : "");
}

coordinator::Payloads GroupClient::user_lines() const {
  return hooks::stack_reader != nullptr ? query(Query::UserLine) : coordinator::Payloads{};
}

std::string GroupClient::name_global(const std::vector<int>& ranks) const {
  constexpr std::size_t kMostInFull = 2;
  const auto is_member = [this](int rank) { return ranks_.contains(rank); };
  auto client = coordinator();
  if (const auto world = world_coordinator(); world && !std::ranges::all_of(ranks, is_member)) {
    client = world;
  }
  if (ranks.size() > kMostInFull || !client) return format_ranks(ranks);
  return fmt::format("{}", fmt::join(client->describe(ranks), ", "));
}

}  // namespace rankwise::group
