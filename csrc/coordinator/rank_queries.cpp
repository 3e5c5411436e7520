#include "coordinator/rank_queries.h"

#include "coordinator/protocol.h"

namespace rankwise::coordinator {
namespace {

/// Whether every rank may ask it at once. The other questions must not get answers from before.
bool is_shared(Query query) {
  return query == Query::Progress || query == Query::Waits;
}

}  // namespace

void Rolls::ask(net::Peer& asker, std::uint32_t id, Query query, const std::string& group) {
  if (query > Query::Waits) throw Error("received a malformed question");
  for (auto& [number, roll] : rolls_) {
    if (is_shared(query) && roll.query == query && roll.group == group) {
      roll.askers.emplace_back(&asker, id);
      return;
    }
  }
  const int number = static_cast<int>(++opened_);
  Roll& roll = rolls_[number];
  roll.query = query;
  roll.group = group;
  roll.askers.emplace_back(&asker, id);
  roll.patience.emplace(loop_, [this, number] { close(number); });
  roll.patience->start(query == Query::Waits ? kWaitsRollCallTime : kRollCallTime);
  const Notice call{Notice::RollCall, group, {number}, {}, encode(query)};
  const auto payload = std::make_shared<const std::string>(encode(std::vector{call}));
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    if (members_[rank] == nullptr) continue;
    roll.awaited.insert(rank);
    members_[rank]->notify(payload);
  }
}

void Rolls::take_answer(int rank, int roll, std::string_view answer) {
  const auto found = rolls_.find(roll);
  if (found == rolls_.end() || found->second.awaited.erase(rank) == 0) return;
  Roll& open = found->second;
  if (!answer.empty() || !is_shared(open.query)) open.answers.put(rank, answer);
  if (open.awaited.empty()) close(roll);
}

void Rolls::remove(int rank) {
  std::vector<int> complete;
  for (auto& [number, roll] : rolls_) {
    roll.awaited.erase(rank);
    if (roll.awaited.empty()) complete.push_back(number);
  }
  for (const int number : complete) close(number);
}

void Rolls::forget(net::Peer& asker) {
  for (auto& [number, roll] : rolls_) {
    std::erase_if(roll.askers, [&](const auto& each) { return each.first == &asker; });
  }
}

void Rolls::close(int roll) {
  const auto node = rolls_.extract(roll);
  const auto payload = std::make_shared<const std::string>(node.mapped().answers.take());
  for (const auto& [asker, id] : node.mapped().askers) asker->reply(id, payload);
}

}  // namespace rankwise::coordinator
