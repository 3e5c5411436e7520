#pragma once

// Where ranks run on a made-up machine with 2 packages of 2 NUMA nodes of 4 caches.

#include <random>
#include <vector>

#include "rankwise/detail/topology.h"

namespace rankwise::test {

using detail::Locality;

inline Locality in_cache(int cache) { return {{cache / 8, cache / 4, cache, -1}}; }

/// As the launcher pins them.
inline std::vector<Locality> spread(int ranks) {
  std::vector<Locality> localities(ranks);
  for (int rank = 0; rank < ranks; ++rank) localities[rank] = in_cache(rank * 16 / ranks);
  return localities;
}

/// In no order, and some of them are pinned only to a package, or not at all.
inline std::vector<Locality> scattered(int ranks) {
  std::mt19937 random(ranks);
  std::vector<Locality> localities(ranks);
  for (Locality& each : localities) {
    each = in_cache(static_cast<int>(random() % 16));
    if (random() % 5 == 0) std::fill(each.domains.begin() + random() % 2, each.domains.end(), -1);
  }
  return localities;
}

}  // namespace rankwise::test
