#include "coordinator/protocol.h"

#include <fmt/core.h>

#include "base/deadline.h"

namespace rankwise::coordinator {

Notice Notice::read(Reader& in) {
  Notice notification{in.get<Kind>(), in.get<std::string>(), in.get<std::vector<int>>(),
                in.get<std::optional<Failure>>(), in.get<std::string>()};
  if (notification.kind > Excuse || (notification.kind < Left && !notification.failure) ||
      (notification.kind >= Letter && notification.ranks.size() != 1)) {
    throw Error("received a malformed notice");
  }
  return notification;
}

RankRuns RankRuns::of(std::span<const int> ranks) {
  std::vector<int> bounds;
  for (const int rank : ranks) {
    if (!bounds.empty() && bounds.back() + 1 == rank) {
      bounds.back() = rank;
    } else {
      bounds.insert(bounds.end(), 2, rank);
    }
  }
  return {std::move(bounds)};
}

std::vector<int> RankRuns::expand(int size) const {
  std::vector<int> ranks;
  for (std::size_t i = 0; i + 1 < bounds.size(); i += 2) {
    for (int rank = bounds[i]; rank <= bounds[i + 1]; ++rank) {
      if (rank < 0 || rank >= size || std::ssize(ranks) == size) {
        throw Error("received a malformed list of ranks");
      }
      ranks.push_back(rank);
    }
  }
  return ranks;
}

MembershipRequest MembershipRequest::read(Reader& in) {
  return {in.get<std::string>(), in.get<std::uint32_t>(), RankRuns{in.get<std::vector<int>>()},
          checked_timeout(Seconds(in.get<double>())), in.get<std::optional<Failure>>()};
}

std::map<int, std::string> decode_notes(std::string_view reply) {
  std::map<int, std::string> notes;
  for (Reader in(reply); !in.rest().empty();) {
    const int index = in.get<int>();
    notes[index] = in.get<std::string>();
  }
  return notes;
}

Failure woke_too_late(int rank, const Process& process) {
  return {Failure::PeerLost,
          fmt::format("{} was declared lost, because it was stopped or cut off for longer than "
                      "RANKWISE_HEARTBEAT_TIMEOUT. It cannot rejoin the job.",
                      describe_rank(rank, process)),
          {rank}};
}

}  // namespace rankwise::coordinator
