#include "group/reports.h"

#include <fmt/core.h>

#include <algorithm>

namespace rankwise::group {
namespace {

constexpr std::size_t kMostRows = 8;

/// Ranks that have the same to say, in order of their first rank.
class Camps {
 public:
  void add(int rank, std::string text) {
    const auto [entry, added] = index_.emplace(text, camps_.size());
    if (added) camps_.emplace_back(std::vector<int>{}, std::move(text));
    camps_[entry->second].first.push_back(rank);
  }

  const std::vector<int>& largest() const {
    return std::ranges::max_element(camps_, {}, [](const auto& camp) { return camp.first.size(); })
        ->first;
  }

  std::string show(const Health& health) const {
    std::vector<std::pair<std::string, std::string>> rows;
    for (std::size_t i = 0; i < std::min(camps_.size(), kMostRows); ++i) {
      rows.emplace_back(health.name(camps_[i].first), camps_[i].second);
    }
    if (camps_.size() > kMostRows) {
      rows.emplace_back("other ranks", fmt::format("{} more variants", camps_.size() - kMostRows));
    }
    return table(rows);
  }

 private:
  std::map<std::string, std::size_t> index_;
  std::vector<std::pair<std::vector<int>, std::string>> camps_;
};

}  // namespace

std::string numbered(const backends::Signature& call) {
  if (call.kind == backends::Signature::kSetUp) return call.describe();
  return fmt::format("call #{}, {},", call.sequence, call.describe());
}

std::string table(const std::vector<std::pair<std::string, std::string>>& rows) {
  std::size_t width = 0;
  for (const auto& row : rows) width = std::max(width, row.first.size());
  std::string text;
  for (const auto& [who, what] : rows) text += fmt::format("\n  {:{}}   {}", who, width, what);
  return text;
}

Failure report_mismatch(const Health& health, std::span<const backends::Signature> calls) {
  const Identity& identity = health.identity();
  Camps camps;
  for (int rank = 0; rank < identity.size(); ++rank) camps.add(rank, calls[rank].describe());
  const std::vector<int>& majority = camps.largest();
  std::vector<int> minority;
  for (int rank = 0; rank < identity.size(); ++rank) {
    if (!std::ranges::binary_search(majority, rank)) minority.push_back(rank);
  }
  const bool mixed =
      std::ranges::any_of(calls, [&](const auto& call) { return call.gpu != calls[0].gpu; });
  return {Failure::Mismatch,
          fmt::format("call #{} on group \"{}\" differs between ranks{}\n"
                      "Every rank must make the same collective calls in the same order.{}",
                      calls[identity.rank].sequence, identity.id, camps.show(health),
                      mixed ? " If one gives GPU buffers, all must; in a scatter, as `out`." : ""),
          health.to_global(minority)};
}

Failure report_absence(const Health& health, const backends::Signature& call,
                       const std::vector<backends::Absentee>& absentees) {
  Camps camps;
  std::vector<int> ranks;
  for (const auto& [rank, last, relays] : absentees) {
    ranks.push_back(rank);
    camps.add(rank, last     ? fmt::format("last call #{}, {}", last->sequence, last->describe())
                    : relays ? "its last call is not known"
                             : "no call yet");
  }
  return {Failure::Timeout, fmt::format("{} for{}", numbered(call), camps.show(health)),
          health.to_global(ranks)};
}

}  // namespace rankwise::group
