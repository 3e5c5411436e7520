#pragma once

#include <algorithm>
#include <cstddef>

namespace rankwise::backends::shm {

/// Processors fetch cache lines in pairs, so what different ranks write lies this far apart.
inline constexpr std::size_t kLine = 128;

/// One slot for each rank, in which it publishes bytes.
struct Slots {
  std::byte* first;
  std::size_t stride;
  int places;
  int shift = 0;  ///< Rank 0 has this slot, and the others follow in a ring.

  std::byte* of(int rank) const {
    const int place = rank + shift;
    return first + (place < places ? place : place - places) * stride;
  }
};

/// Divides some bytes among the ranks, in whole lines. The last slices may be short or empty.
class EvenSlices {
 public:
  EvenSlices(std::size_t bytes, int ranks)
      : bytes_(bytes), each_(((bytes - 1) / ranks / kLine + 1) * kLine) {}

  std::size_t start(int rank) const { return std::min(rank * each_, bytes_); }
  std::size_t size(int rank) const { return start(rank + 1) - start(rank); }

 private:
  std::size_t bytes_;
  std::size_t each_;
};

}  // namespace rankwise::backends::shm
