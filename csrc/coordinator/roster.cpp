#include "coordinator/roster.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"
#include "base/text.h"

namespace rankwise::coordinator {

bool Rosters::is_quorum(const std::set<int>& voters, std::optional<std::uint32_t> own_term) const {
  return std::ranges::all_of(list, [&](const Roster& roster) {
    int lead = 0;
    bool any = false;
    for (const int rank : roster.members.expand(env::kMaxWorldSize)) {
      if (is_gone(rank)) continue;
      any |= voters.contains(rank);
      lead += voters.contains(rank) ? 1 : -1;
    }
    return lead > 0 || (lead == 0 && any && roster.term == own_term);
  });
}

bool Rosters::is_gone(int rank) const { return std::ranges::binary_search(gone, rank); }

void Rosters::note_gone(int rank) {
  const auto place = std::ranges::lower_bound(gone, rank);
  if (place == gone.end() || *place != rank) gone.insert(place, rank);
}

void Rosters::merge(const Rosters& other) {
  const auto installed = std::max(list.front().version(), other.list.front().version());
  for (const Roster& theirs : other.list) {
    const auto is_same = [&](const Roster& ours) {
      return ours.version() == theirs.version() && ours.members.bounds == theirs.members.bounds;
    };
    if (std::ranges::none_of(list, is_same)) list.push_back(theirs);
  }
  std::erase_if(list, [&](const Roster& roster) { return roster.version() < installed; });
  std::ranges::stable_sort(list, {}, &Roster::version);
  for (const int rank : other.gone) note_gone(rank);
  next_rank = std::max(next_rank, other.next_rank);
}

Failure Rosters::no_quorum(const std::set<int>& voters) const {
  std::set<int> silent;
  for (const Roster& roster : list) {
    for (const int rank : roster.members.expand(env::kMaxWorldSize)) {
      if (!voters.contains(rank) && !is_gone(rank)) silent.insert(rank);
    }
  }
  const std::vector here(voters.begin(), voters.end());
  const std::vector there(silent.begin(), silent.end());
  if (here.empty() || there.empty()) return {Failure::PeerLost, "the job has lost all its members"};
  return {
      Failure::PeerLost,
      fmt::format("this side of the job has no majority, so it cannot go on: {} cannot reach "
                  "{}, where the job may be going on. Processes on this side may join it afresh.",
                  format_ranks(here), format_ranks(there)),
      there};
}

void Contacts::write(Writer& out) const {
  out.put(std::uint64_t{by_rank.size()});
  const std::string* last = nullptr;
  for (const auto& [rank, standby] : by_rank) {
    const bool is_new = last == nullptr || *last != standby.host;
    out.put(rank, static_cast<std::uint16_t>(standby.port), is_new);
    if (is_new) out.put(standby.host);
    last = &standby.host;
  }
}

Contacts Contacts::read(Reader& in) {
  constexpr std::size_t kLongestAddress = 64;
  Contacts contacts;
  std::string host;
  for (auto left = in.get<std::uint64_t>(); left > 0; --left) {
    const int rank = in.get<int>();
    const int port = in.get<std::uint16_t>();
    if (in.get<bool>()) in.read(host);
    if (host.size() > kLongestAddress) throw Error("received a malformed address");
    contacts.by_rank[rank] = {host, port};
  }
  return contacts;
}

}  // namespace rankwise::coordinator
