#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "backends/shm/slots.h"

namespace rankwise::backends::shm {

/// Finds out when all of many ranks have taken a step, and whether they agree, without each reading
/// the flags of all the others.
///
/// A rank counts itself at its leaf. The last to be counted at a node compares itself with one rank
/// under each of the node's children, and goes on to the parent. The last at the root gives the
/// verdict. So nobody waits on the way, and a rank needs its core only once in a step.
class CombiningTree {
 public:
  static constexpr int kFanIn = 8;

  /// A rank may be counted for one step while another is still on its way in the step before, so
  /// odd and even steps have a word each.
  struct alignas(kLine) Node {
    std::array<std::atomic<std::uint64_t>, 2> words;
  };

  /// More than are needed: n/8 + n/64 + ..., each rounded up, and two for the verdict.
  static constexpr int nodes_for(int size) { return size / (kFanIn - 1) + 8; }

  /// `nodes` is zeroed.
  CombiningTree(int rank, int size, Node* nodes) : rank_(rank), size_(size), nodes_(nodes) {}

  /// Call it once this rank's signature is published. `differs(rank)` compares with that rank's.
  /// Returns whether this rank has ended the step.
  template <class Differs>
  bool arrive(std::uint64_t step, Differs differs) {
    Node* level = nodes_ + kFirstLeaf;
    for (int stride = 1; stride < size_; stride *= kFanIn) {
      const int span = stride * kFanIn;
      const int first = rank_ / span * span;
      const int end = std::min(first + span, size_);
      const std::uint64_t children = (end - first - 1) / stride + 1;
      auto& count = level[rank_ / span].words[step & 1];
      if ((count.fetch_add(1, std::memory_order_acq_rel) + 1) % children != 0) return false;
      for (int rank = first; rank < end; rank += stride) {
        if (differs(rank)) word(kDiffered, step).store(step, std::memory_order_relaxed);
      }
      level += (size_ - 1) / span + 1;
    }
    word(kEnded, step).store(step, std::memory_order_release);
    return true;
  }

  bool ended(std::uint64_t step) const {
    return word(kEnded, step).load(std::memory_order_acquire) == step;
  }

  /// Only once ended().
  bool agreed(std::uint64_t step) const {
    return word(kDiffered, step).load(std::memory_order_relaxed) != step;
  }

 private:
  enum Place { kEnded, kDiffered, kFirstLeaf };

  std::atomic<std::uint64_t>& word(Place place, std::uint64_t step) const {
    return nodes_[place].words[step & 1];
  }

  int rank_;
  int size_;
  Node* nodes_;
};

}  // namespace rankwise::backends::shm
