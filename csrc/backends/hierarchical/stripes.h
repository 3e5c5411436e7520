#pragma once

#include <vector>

#include "backends/hierarchical/host_layout.h"
#include "backends/interface/collective.h"

namespace rankwise::backends::hierarchical {

/// How a large call is divided among the ranks, and into rounds. All ranks compute the same.
///
/// Some ranks are *owners*, each of one slice in every round. On each other host an owner has a
/// *relay*: the rank that exchanges the slice with it on behalf of that host.
class Stripes {
 public:
  /// Has the owner that each of this host's ranks stands for, or -1. One step inside the host
  /// serves them all. In this host's own wave each owner stands for itself.
  using Wave = std::vector<int>;

  /// Whether the call is long enough for each host to own a slice that is worth a message.
  static bool suit(const Collective& call, const HostLayout& layout);

  Stripes(const Collective& call, const HostLayout& layout);

  std::size_t rounds() const { return rounds_; }
  /// The length of a whole slice. Those at the end of a part are shorter, or empty.
  std::size_t slice_bytes() const { return slice_; }
  bool is_owner(int rank) const { return places_[rank] >= 0; }
  int relay(int owner, int host) const {
    const std::vector<int>& members = layout_.members(host);
    return members[layout_.index_of(owner) % members.size()];
  }
  /// The other hosts' waves come first, so that the network has work soonest.
  const std::vector<Wave>& waves() const { return waves_; }

  /// The owner's slice of `part`, which is the owner's own part if the call has one for each rank.
  template <class Span>
  Span slice(Span part, int owner, std::size_t round) const {
    if (owner < 0 || !is_owner(owner)) return {};
    return window(part, (round * slices_ + places_[owner]) * slice_, slice_);
  }

  /// All slices of a round, in a call that has one part.
  template <class Span>
  Span chunk(Span part, std::size_t round) const {
    return window(part, round * slices_ * slice_, slices_ * slice_);
  }

 private:
  const HostLayout& layout_;
  std::vector<int> places_;  ///< Where each rank's slice lies among those of a round, or -1.
  std::vector<Wave> waves_;
  std::size_t slices_ = 1;  ///< How many slices a round takes from each part.
  std::size_t slice_ = 0;
  std::size_t rounds_ = 0;
};

}  // namespace rankwise::backends::hierarchical
