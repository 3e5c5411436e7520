#pragma once

#include <cstddef>

#include "backends/shm/host_resources.h"
#include "backends/shm/shared_arrays.h"

namespace rankwise::backends::shm {

/// The memory that all ranks of a group have mapped.
///
/// It holds the ControlBlock, all headers, the tree's nodes and the ranks' resources, and then for
/// each rank its two buffers and its rings. A rank allocates those itself, so that they lie on its
/// NUMA node.
class Segment {
 public:
  static constexpr int kMaxRanks = 1024;

  /// All the group's ranks must call it.
  Segment(const Setup& setup, WaitMode known);

  StepBarrier::Memory steps() const;
  Revocation& revocation() const { return control().revocation; }
  Slots rings() const { return per_rank(2 * StepBarrier::kBufferBytes); }
  std::span<HostResources> resources() const;
  std::vector<Locality> localities() const;

 private:
  struct alignas(kLine) ControlBlock {
    EventCount event_count;
    Revocation revocation;
  };

  ControlBlock& control() const { return *reinterpret_cast<ControlBlock*>(data_.get()); }
  Slots per_rank(std::size_t offset) const {
    return {data_.get() + front_ + offset, per_rank_, ranks_};
  }

  int ranks_;
  // The offsets at which the parts begin.
  std::size_t nodes_;
  std::size_t resources_;
  std::size_t front_;
  std::size_t per_rank_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace rankwise::backends::shm
