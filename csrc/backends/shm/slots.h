#pragma once

#include <cstddef>

namespace rankwise::backends::shm {

/// Processors fetch cache lines in pairs, so what different ranks write lies this far apart.
inline constexpr std::size_t kLine = 128;

/// One place per rank to publish bytes in.
struct Slots {
  std::byte* first;
  std::size_t stride;
  int places;
  int shift = 0;  ///< Rank 0 has this place, and the others follow in a ring.

  std::byte* of(int rank) const {
    const int place = rank + shift;
    return first + (place < places ? place : place - places) * stride;
  }
};

}  // namespace rankwise::backends::shm
