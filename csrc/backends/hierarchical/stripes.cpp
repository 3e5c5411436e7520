#include "backends/hierarchical/stripes.h"

namespace rankwise::backends::hierarchical {
namespace {

/// A rank is made an owner only if its share of the call comes to this much.
constexpr std::size_t kMinShareBytes = std::size_t{128} << 10;
constexpr std::size_t kMinSliceBytes = std::size_t{16} << 10;
/// The busiest rank handles about this much in a round.
constexpr std::size_t kRoundBytes = std::size_t{2} << 20;

std::size_t divide_up(std::size_t whole, std::size_t by) { return (whole + by - 1) / by; }

bool has_part_per_rank(const Collective& call) {
  return call.kind == OpKind::AllGather || call.kind == OpKind::ReduceScatter;
}

}  // namespace

bool Stripes::suit(const Collective& call, const HostLayout& layout) {
  const std::size_t whole = has_part_per_rank(call) ? call.bytes * layout.size() : call.bytes;
  return call.bytes >= kMinSliceBytes && whole >= kMinShareBytes * layout.hosts();
}

Stripes::Stripes(const Collective& call, const HostLayout& layout)
    : layout_(layout), places_(layout.size(), -1) {
  const bool per_rank = has_part_per_rank(call);
  const std::size_t most = per_rank ? layout.size() : call.bytes / kMinShareBytes / layout.hosts();
  std::vector<std::size_t> owners(layout.hosts());
  std::size_t smallest_host = layout.size();
  int next_place = 0;
  for (int host = 0; host < layout.hosts(); ++host) {
    const std::vector<int>& members = layout.members(host);
    smallest_host = std::min(smallest_host, members.size());
    if (call.one_sender() && host == layout.host_of(call.root)) continue;
    owners[host] = std::min(most, members.size());
    for (std::size_t i = 0; i < owners[host]; ++i)
      places_[members[i]] = per_rank ? 0 : next_place++;
  }
  slices_ = std::max(next_place, 1);

  const std::size_t here = layout.local_ranks().size();
  std::size_t most_waves = 0;
  for (int distance = 1; distance <= layout.hosts(); ++distance) {
    const int host = (layout.host() + distance) % layout.hosts();
    most_waves += divide_up(owners[host], smallest_host);
    for (std::size_t i = 0; i < owners[host]; ++i) {
      if (i % here == 0) waves_.emplace_back(here, -1);
      waves_.back()[i % here] = layout.members(host)[i];
    }
  }

  rounds_ = divide_up(call.bytes, slices_ * std::max(kRoundBytes / most_waves, kMinSliceBytes));
  slice_ = divide_up(call.bytes, slices_ * rounds_ * kernels::kCacheLine) * kernels::kCacheLine;
}

}  // namespace rankwise::backends::hierarchical
