#include "coordinator/protocol.h"

#include <fmt/format.h>

namespace rankwise::coordinator {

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

bool RankRuns::contains(int rank) const {
  for (std::size_t i = 0; i + 1 < bounds.size(); i += 2) {
    if (bounds[i] <= rank && rank <= bounds[i + 1]) return true;
  }
  return false;
}

View View::of(std::uint32_t epoch, std::span<const int> members, std::span<const int> hosts) {
  View view{epoch, RankRuns::of(members), {}};
  for (const int host : hosts) {
    if (view.hosts.empty() || view.hosts.back().host != host) view.hosts.push_back({host});
    ++view.hosts.back().ranks;
  }
  return view;
}

std::vector<int> View::member_hosts() const {
  std::vector<int> each;
  for (const HostRun& run : hosts) each.insert(each.end(), run.ranks, run.host);
  return each;
}

Payloads decode_payloads(std::string_view reply) {
  Payloads payloads;
  for (Reader in(reply); !in.rest().empty();) {
    const int participant = in.get<int>();
    in.read(payloads[participant]);
  }
  return payloads;
}

Failure evicted_error(int rank, const Process& process) {
  return {Failure::PeerLost,
          fmt::format("{} was declared lost, because it was stopped or cut off for longer than "
                      "RANKWISE_HEARTBEAT_TIMEOUT. It is no longer a member, but may join afresh.",
                      describe_rank(rank, process)),
          {rank}};
}

}  // namespace rankwise::coordinator
