#pragma once

#include <cstddef>

#include <sched.h>

#include "backends/shm/step_barrier.h"
#include "base/process.h"

namespace rankwise::backends::shm {

/// The memory that all ranks of a group have mapped. It has no name in any file system, so it ends
/// with its last user and does not count against /dev/shm.
///
/// It holds the ControlBlock and all headers, and then for each rank its two buffers and its rings.
class Segment {
 public:
  static constexpr int kMaxRanks = 1024;

  struct ControlBlock {
    alignas(kLine) EventCount event_count;
    /// A bit for each core that some rank may run on.
    alignas(kLine) std::array<std::atomic<std::uint64_t>, CPU_SETSIZE / 64> cores;
    std::atomic<bool> known_oversubscribed;
    std::array<CombiningTree::Node, CombiningTree::nodes_for(kMaxRanks)> tree;
  };

  /// All the group's ranks must call it. `oversubscribed` is what this rank knows of the host.
  Segment(const Setup& setup, bool oversubscribed);

  ControlBlock& control() const { return *reinterpret_cast<ControlBlock*>(data_.get()); }
  StepBarrier::Header* headers() const {
    return reinterpret_cast<StepBarrier::Header*>(&control() + 1);
  }
  Slots buffers() const { return {data_.get() + front_, per_rank_, ranks_}; }
  Slots rings() const {
    return {buffers().first + 2 * StepBarrier::kBufferBytes, per_rank_, ranks_};
  }
  /// Whether the ranks have fewer cores than they need, or any of them knows that the host has. All
  /// get the same answer, as they must: it decides into how many steps a call is cut.
  bool oversubscribed() const;

 private:
  int ranks_;
  std::size_t front_;
  std::size_t per_rank_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace rankwise::backends::shm
