#pragma once

// The collectives that only move bytes.

#include "backends/shm/step_barrier.h"

namespace rankwise::backends::shm {

/// Each sender has one part for all receivers: Broadcast, AllGather and Gather.
void broadcast_or_gather(StepBarrier& steps, const Collective& call);

/// Each sender has a part for each receiver: Scatter and AllToAll.
void scatter_or_all_to_all(StepBarrier& steps, const Collective& call);

/// How a step of a deal lies in an area: a sender's place has a hand for each of the others.
class BlockLayout {
 public:
  BlockLayout(int ranks, std::size_t part_bytes);

  /// It is a whole number of any element that can be reduced.
  std::size_t each() const { return each_; }
  std::size_t all() const { return each_ * (ranks_ - 1); }

  std::byte* at(const Slots& slots, int sender, int receiver) const {
    const int distance = receiver > sender ? receiver - sender : receiver + ranks_ - sender;
    return slots.of(sender) + (distance - 1) * each_;
  }

 private:
  int ranks_;
  std::size_t each_;
};

}  // namespace rankwise::backends::shm
