#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/shm/slots.h"
#include "kernels/copy.h"
#include "rankwise/detail/topology.h"

namespace rankwise::backends::shm {

/// A barrier for many ranks that also finds out whether they agree, without each rank reading the
/// flags of all the others. It can collect a few bytes from each rank on the way.
///
/// A rank increments the counter of its leaf. The last to arrive at a node compares its signature
/// with that of one rank under each child, and goes on to the parent. The last at the root
/// publishes the result. No rank waits on the way up, so each needs its core only once in a step.
///
/// Ranks that share a cache share a subtree, and so do those of a NUMA node and of a package. Only
/// one rank of such a domain therefore touches lines outside it on the way up.
class CombiningTree {
 public:
  static constexpr int kFanIn = 8;
  /// The most that it collects from each rank.
  static constexpr std::size_t kMaxValueBytes = kLine;

  /// One rank may arrive for a step while another is still climbing in the step before, so odd and
  /// even steps have a half each.
  struct Node {
    struct alignas(kLine) Half {
      std::atomic<std::uint64_t> word;
      /// The values of the ranks right below it, without gaps.
      alignas(16) std::array<std::byte, kFanIn * kMaxValueBytes> values;
    };
    std::array<Half, 2> halves;
  };

  /// A tree has fewer nodes than ranks, and two more hold the result.
  static constexpr int nodes_for(int size) { return size + kFirstNode; }

  /// `nodes` is zeroed, and `localities` has an entry for each rank.
  CombiningTree(int rank, std::span<const detail::Locality> localities, Node* nodes);

  /// Call it once this rank's signature is published. `differs(rank)` compares with that rank's.
  /// `values` has `bytes` from each rank. Returns whether this rank is the last, and must call
  /// end().
  template <class Differs>
  bool arrive(std::uint64_t step, Differs differs, const Slots& values, std::size_t bytes) {
    for (const Ancestor& ancestor : path_) {
      Node::Half& node = half(ancestor.node, step);
      const std::uint64_t arrived = node.word.fetch_add(1, std::memory_order_acq_rel) + 1;
      if (arrived % ancestor.children.size() != 0) return false;
      for (const int rank : ancestor.children) {
        if (differs(rank)) half(kDiffered, step).word.store(step, std::memory_order_relaxed);
        if (bytes == 0 || seats_[rank].node != ancestor.node) continue;
        kernels::copy(value(rank, step, bytes), values.of(rank), bytes);
      }
    }
    return true;
  }

  /// Where a rank's value lies once all have arrived and agreed.
  std::byte* value(int rank, std::uint64_t step, std::size_t bytes) const {
    return half(seats_[rank].node, step).values.data() + seats_[rank].index * bytes;
  }

  /// The last rank may leave a value here for all the others, in the line that they poll.
  std::byte* result(std::uint64_t step) const { return half(kEnded, step).values.data(); }

  void end(std::uint64_t step) { half(kEnded, step).word.store(step, std::memory_order_release); }

  bool ended(std::uint64_t step) const {
    return half(kEnded, step).word.load(std::memory_order_acquire) == step;
  }

  /// Call it only once all ranks have arrived.
  bool agreed(std::uint64_t step) const {
    return half(kDiffered, step).word.load(std::memory_order_relaxed) != step;
  }

 private:
  enum Place { kEnded, kDiffered, kFirstNode };

  struct Ancestor {
    int node;
    std::vector<int> children;  ///< It has the first rank under each child.
  };

  /// Where a rank hangs in the tree.
  struct Seat {
    int node = -1;
    int index = 0;
  };

  class Builder;

  Node::Half& half(int node, std::uint64_t step) const { return nodes_[node].halves[step & 1]; }

  Node* nodes_;
  std::vector<Ancestor> path_;  ///< It leads from this rank's leaf to the root.
  std::vector<Seat> seats_;
};

}  // namespace rankwise::backends::shm
