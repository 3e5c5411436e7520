#pragma once

// The collectives that only move bytes.

#include "backends/shm/lockstep.h"

namespace rankwise::backends::shm {

/// Each sender has one part for all receivers: Broadcast, AllGather and Gather.
void share(Lockstep& steps, const Collective& call);

/// Each sender has a part for each receiver: Scatter and AllToAll.
void deal(Lockstep& steps, const Collective& call);

/// How many bytes for each rank one step of a deal carries. It is a whole number of any element
/// that can be reduced.
inline std::size_t hand_bytes(const Lockstep& steps, std::size_t part_bytes) {
  return std::min(part_bytes, Lockstep::kBufferBytes / 2 / steps.size() / kLine * kLine);
}

}  // namespace rankwise::backends::shm
