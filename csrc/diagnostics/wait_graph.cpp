#include "diagnostics/wait_graph.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <set>

#include "base/text.h"

namespace rankwise::diagnostics {
namespace {

constexpr int kMostRanks = 1 << 20;

using Edges = std::map<int, std::vector<int>>;

/// Returns the ranks of a cycle, without those that only lead into it.
std::vector<int> cycle_of(const Edges& edges) {
  std::map<int, int> waiters;
  for (const auto& [rank, needed] : edges) {
    waiters.try_emplace(rank);
    for (const int other : needed) ++waiters[other];
  }
  std::vector<int> outside;
  for (const auto& [rank, count] : waiters) {
    if (count == 0) outside.push_back(rank);
  }
  for (std::size_t i = 0; i < outside.size(); ++i) {
    for (const int other : edges.at(outside[i])) {
      if (--waiters[other] == 0) outside.push_back(other);
    }
  }
  std::vector<int> cycle;
  for (const auto& [rank, count] : waiters) {
    if (count > 0) cycle.push_back(rank);
  }
  return cycle;
}

}  // namespace

WaitGraph::WaitGraph(const std::map<int, std::string>& answers) {
  for (const auto& [rank, answer] : answers) {
    for (Reader in(answer); !in.rest().empty();) {
      const auto part = in.get<GroupWaits>();
      ranks_[rank].emplace(part.group, part);
    }
  }
}

std::vector<int> WaitGraph::needed_by(const std::string& group, const Wait& wait) const {
  std::vector<int> needed = wait.ranks.expand(kMostRanks);
  if (!wait.sequence) return needed;
  std::erase_if(needed, [&](int rank) {
    const auto groups = ranks_.find(rank);
    if (groups == ranks_.end()) return false;
    const auto part = groups->second.find(group);
    return part != groups->second.end() &&
           static_cast<std::int32_t>(part->second.entered - *wait.sequence) >= 0;
  });
  return needed;
}

std::vector<int> WaitGraph::needed_by(int rank) const {
  const auto groups = ranks_.find(rank);
  if (groups == ranks_.end()) return {};
  std::set<int> needed;
  for (const auto& [group, part] : groups->second) {
    for (const Wait& wait : part.waits) {
      std::ranges::copy(needed_by(group, wait), std::inserter(needed, needed.end()));
    }
  }
  needed.erase(rank);
  return {needed.begin(), needed.end()};
}

std::string WaitGraph::describe(int rank) const {
  std::vector<std::string> waits;
  for (const auto& [group, part] : ranks_.at(rank)) {
    for (const Wait& wait : part.waits) {
      std::vector<int> needed = needed_by(group, wait);
      std::erase(needed, rank);
      if (needed.empty()) continue;
      std::ranges::sort(needed);
      waits.push_back(
          fmt::format("for {} in {} on group \"{}\"", format_ranks(needed), wait.call, group));
    }
  }
  return fmt::format("waits {}", fmt::join(waits, ", and "));
}

WaitGraph::Chain WaitGraph::follow(int rank, const std::vector<int>& needed) const {
  Chain chain;
  Edges edges{{rank, needed}};
  for (std::deque<int> open(needed.begin(), needed.end()); !open.empty(); open.pop_front()) {
    const int next = open.front();
    if (edges.contains(next)) continue;
    const std::vector<int>& further = edges[next] = needed_by(next);
    if (further.empty()) {
      chain.ends.push_back(next);
    } else {
      chain.steps.emplace_back(next, describe(next));
      open.insert(open.end(), further.begin(), further.end());
    }
  }
  std::ranges::sort(chain.ends);
  if (chain.ends.empty()) chain.cycle = cycle_of(edges);
  return chain;
}

}  // namespace rankwise::diagnostics
