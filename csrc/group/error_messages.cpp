#include "group/error_messages.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/dtype_names.h"
#include "base/text.h"

namespace rankwise::group {
namespace {

constexpr std::size_t kMostRows = 8;

/// Collects the ranks that have the same text, in the order of their first rank.
class RankGroups {
 public:
  void add(int rank, std::string text) {
    const auto [entry, added] = index_.emplace(text, groups_.size());
    if (added) groups_.emplace_back(std::vector<int>{}, std::move(text));
    groups_[entry->second].first.push_back(rank);
  }

  bool empty() const { return groups_.empty(); }

  const std::vector<int>& largest() const {
    return std::ranges::max_element(groups_, {},
                                    [](const auto& group) { return group.first.size(); })
        ->first;
  }

  std::string show(const GroupClient& client) const {
    std::vector<std::pair<std::string, std::string>> rows;
    for (std::size_t i = 0; i < std::min(groups_.size(), kMostRows); ++i) {
      rows.emplace_back(client.name(groups_[i].first), groups_[i].second);
    }
    if (groups_.size() > kMostRows) {
      rows.emplace_back("other ranks", fmt::format("{} more variants", groups_.size() - kMostRows));
    }
    return table(rows);
  }

 private:
  std::map<std::string, std::size_t> index_;
  std::vector<std::pair<std::vector<int>, std::string>> groups_;
};

/// Adds to a rank's text the line of the program that the rank is at.
class UserLines {
 public:
  explicit UserLines(const GroupClient& client)
      : group_(client.identity()), lines_(client.user_lines()) {}

  bool empty() const { return lines_.empty(); }

  std::string of(int rank) const {
    const auto line = lines_.find(group_.global_ranks[rank]);
    return line != lines_.end() ? line->second : "";
  }

  std::string after(const std::string& text, int rank, std::string_view lead) const {
    return of(rank).empty() ? text : fmt::format("{} {} {}", text, lead, of(rank));
  }

 private:
  const Identity& group_;
  coordinator::Payloads lines_;
};

/// Asks the other ranks what they call those dtypes that this process has not used.
void learn_names(const GroupClient& client, const std::vector<DType>& dtypes) {
  if (std::ranges::none_of(dtypes, dtype_names::is_unknown)) return;
  for (const auto& [rank, names] : client.query(Query::DTypeNames)) {
    dtype_names::add_encoded(names, dtypes);
  }
}

}  // namespace

std::string numbered(const Signature& call) {
  if (call.kind == Signature::kSetUp) return call.describe();
  return fmt::format("call #{}, {},", call.sequence, call.describe());
}

std::string table(const std::vector<std::pair<std::string, std::string>>& rows) {
  std::size_t width = 0;
  for (const auto& row : rows) width = std::max(width, row.first.size());
  std::string text;
  for (const auto& [who, what] : rows) text += fmt::format("\n  {:{}}   {}", who, width, what);
  return text;
}

Failure report_mismatch(const GroupClient& client, std::span<const Signature> calls) {
  const Identity& identity = client.identity();
  std::vector<DType> dtypes;
  for (const Signature& call : calls) dtypes.push_back(call.dtype);
  learn_names(client, dtypes);
  const UserLines lines(client);
  RankGroups groups;
  RankGroups flattened;
  for (int rank = 0; rank < identity.size(); ++rank) {
    Signature flat = calls[rank];
    flat.shape = 0;
    // A call on a GPU has returned by the time it is compared.
    const char* const lead = calls[rank].gpu != 0 ? "and is now at" : "at";
    groups.add(rank, lines.after(calls[rank].describe(), rank, lead));
    flattened.add(rank, flat.describe());
  }
  const std::vector<int>& alike = flattened.largest();
  RankGroups shaped;
  for (const int rank : alike) {
    if (calls[rank].shape != 0) shaped.add(rank, calls[rank].describe());
  }
  const std::uint64_t shape = shaped.empty() ? 0 : calls[shaped.largest().front()].shape;
  std::vector<int> minority;
  for (int rank = 0; rank < identity.size(); ++rank) {
    if (!std::ranges::binary_search(alike, rank) ||
        !backends::shapes_meet(calls[rank].shape, shape)) {
      minority.push_back(rank);
    }
  }
  const bool mixed =
      std::ranges::any_of(calls, [&](const auto& call) { return call.gpu != calls[0].gpu; });
  return {Failure::Mismatch,
          fmt::format("call #{} on group \"{}\" differs between ranks{}\n"
                      "Every rank must make the same collective calls in the same order.{}",
                      calls[identity.rank].sequence, identity.id, groups.show(client),
                      mixed ? " If one gives GPU buffers, all must; in a scatter, as `out`." : ""),
          client.identity().to_global(minority)};
}

Failure report_mismatch(const GroupClient& client, const Matcher::Mismatch& mismatch) {
  const Identity& group = client.identity();
  const bool refused = mismatch.sent.type == Envelope::Refusal;
  learn_names(client, {mismatch.sent.dtype});
  // A send may have returned, and a receive may only have been started.
  const UserLines lines(client);
  const std::string sent = refused ? mismatch.refusal : describe(true, mismatch.sent, group.rank);
  const std::string expected = describe(false, mismatch.expected, mismatch.sender);
  const std::string sides =
      table({{client.name({mismatch.sender}), lines.after(sent, mismatch.sender, "and is now at")},
             {client.own_name(), lines.after(expected, group.rank, "and is now at")}});
  if (refused) {
    return {Failure::Mismatch,
            fmt::format("a send on group \"{}\" was refused, and its receive was made{}\n"
                        "The receive would get the sender's next message instead. Check the "
                        "arguments before the send.",
                        group.id, sides),
            client.identity().to_global({mismatch.sender})};
  }
  return {Failure::Mismatch,
          fmt::format("a message on group \"{}\" differs from its receive{}\n"
                      "A receive must have the dtype and the count of the message, and its shape "
                      "unless one of them is flat.{}",
                      group.id, sides,
                      mismatch.sent.gpu || mismatch.expected.gpu
                          ? " On GPUs, both ends must be there, and messages arrive in the order "
                            "sent, whatever their tags."
                          : ""),
          client.identity().to_global({std::max(group.rank, mismatch.sender)})};
}

Failure report_mismatch(const GroupClient& client, const Signature& call,
                        std::span<const std::vector<detail::Tree::Node>> trees) {
  constexpr std::size_t kMostPaths = 4;
  std::vector<std::string> paths;
  std::map<std::string, std::vector<std::string>> contents;
  for (std::size_t rank = 0; rank < trees.size(); ++rank) {
    for (const auto& [path, content] : trees[rank]) {
      const auto [entry, is_new] = contents.try_emplace(path, trees.size(), "nothing");
      if (is_new) paths.push_back(path);
      entry->second[rank] = content;
    }
  }
  std::vector<std::string> differing;
  std::string details;
  std::set<int> minority;
  for (const std::string& path : paths) {
    const std::vector<std::string>& by_rank = contents[path];
    const auto holds_path = [&](const std::string& other) { return path.starts_with(other + '['); };
    if (std::ranges::count(by_rank, by_rank.front()) == std::ssize(by_rank) ||
        std::ranges::any_of(differing, holds_path)) {
      continue;
    }
    if (differing.size() == kMostPaths) {
      details += "\nand at further paths.";
      break;
    }
    differing.push_back(path);
    RankGroups groups;
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) groups.add(rank, by_rank[rank]);
    details +=
        fmt::format("{}at {}{}", details.empty() ? " " : "\nand ", path, groups.show(client));
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
      if (!std::ranges::binary_search(groups.largest(), rank)) minority.insert(rank);
    }
  }
  RankGroups callers;
  const UserLines lines(client);
  for (int rank = 0; rank < std::ssize(trees); ++rank) callers.add(rank, lines.of(rank));
  if (!lines.empty()) details += "\nThe call was made at" + callers.show(client);
  return {Failure::Mismatch,
          fmt::format("{} on group \"{}\" differs between ranks{}\n"
                      "Every rank must give the same keys and lengths, and arrays of the same "
                      "dtypes and shapes.",
                      numbered(call), client.identity().id, details),
          client.identity().to_global({minority.begin(), minority.end()})};
}

Failure report_wrong_part(const GroupClient& client, std::string_view call, int sender,
                          std::size_t bytes, std::string_view why) {
  const Identity& group = client.identity();
  return {Failure::Mismatch,
          fmt::format("in {} on group \"{}\", {} sends {} bytes to {}, {}", call, group.id,
                      client.name({sender}), bytes, client.name({group.rank}), why),
          group.to_global(sender == group.rank ? std::vector{sender}
                                               : std::vector{sender, group.rank})};
}

std::string explain_window() {
  return fmt::format(
      "A sender is held back once {} MiB of its short messages wait for their receives at one "
      "rank.",
      kUnreceivedBytes >> 20);
}

Failure report_overrun(const GroupClient& client, const Transfer& transfer,
                       const std::vector<int>& senders) {
  const Identity& group = client.identity();
  return {
      Failure::Other,
      fmt::format(
          "{} on group \"{}\" waits in {} for {}, which cannot go on until its earlier "
          "messages are received. {}\nReceive the earlier messages first, or send them with isend.",
          client.own_name(), group.id, describe(transfer), client.name(senders), explain_window()),
      client.identity().to_global(senders)};
}

Failure report_refusal(const GroupClient& client, const Signature& call,
                       const MismatchReporter::Refusals& refusals) {
  RankGroups groups;
  std::vector<int> ranks;
  for (const auto& [rank, reason] : refusals) {
    groups.add(rank, reason);
    ranks.push_back(rank);
  }
  return {Failure::Mismatch,
          fmt::format("{} on group \"{}\" was made by some ranks and refused by others{}\n"
                      "A rank cannot skip or repeat a collective alone. Check its arguments before "
                      "the call, and let all ranks take part.",
                      numbered(call), client.identity().id, groups.show(client)),
          client.identity().to_global(ranks)};
}

std::string report_chain(const diagnostics::WaitGraph::Chain& chain, std::string_view culprits) {
  std::vector<std::pair<std::string, std::string>> rows;
  for (const auto& [rank, wait] : chain.steps) {
    if (rows.size() == kMostRows) break;
    rows.emplace_back(fmt::format("rank {}", rank), wait);
  }
  if (chain.steps.size() > kMostRows) {
    rows.emplace_back("other ranks", fmt::format("{} more wait", chain.steps.size() - kMostRows));
  }
  return fmt::format(
      "{}{}\n{} {}.", rows.empty() ? "" : "\nOther ranks are waiting too:", table(rows),
      chain.cycle.empty() ? "The chain of waits ends at" : "The waits form a circle among",
      culprits);
}

std::string report_user_lines(const GroupClient& client, const std::vector<int>& global_ranks) {
  const coordinator::Payloads lines = client.user_lines();
  std::map<std::string, std::vector<int>> ranks_at;
  for (const int rank : global_ranks) {
    if (const auto line = lines.find(rank); line != lines.end())
      ranks_at[line->second].push_back(rank);
  }
  std::string text;
  std::size_t rows = 0;
  for (const auto& [line, ranks] : ranks_at) {
    if (++rows > kMostRows) break;
    text += fmt::format("\nRight now {} {} at {}", format_ranks(ranks),
                        ranks.size() == 1 ? "is" : "are", line);
  }
  return text;
}

Failure report_absence(const GroupClient& client, const Signature& call,
                       const std::vector<PendingRank>& pending_ranks) {
  RankGroups groups;
  std::vector<int> ranks;
  for (const auto& [rank, last, indirect] : pending_ranks) {
    ranks.push_back(rank);
    groups.add(rank, last       ? fmt::format("last call #{}, {}", last->sequence, last->describe())
                     : indirect ? "its last call is not known"
                                : "no call yet");
  }
  return {Failure::Timeout, fmt::format("{} for{}", numbered(call), groups.show(client)),
          client.identity().to_global(ranks)};
}

Failure report_absence_in_set_up(const GroupClient& client, const std::vector<int>& ranks,
                                 std::string_view id, Seconds timeout) {
  return {Failure::Timeout,
          fmt::format("{} did not take part in setting up group \"{}\" within {:g} s",
                      client.name(ranks), id, timeout.count()),
          client.identity().to_global(ranks)};
}

}  // namespace rankwise::group
