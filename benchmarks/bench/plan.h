#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "catalog.h"
#include "options.h"

namespace bench {

/// One line of the results.
struct Cell {
  Collective collective;
  Type type;
  Operator op;
  int ranks;
  std::size_t count;  ///< The elements in one rank's part.
  std::optional<int> root;
  bool in_place;
  int iterations = 0;
  int warmup = 0;

  std::size_t input_count() const { return count * (collective.input_per_rank ? ranks : 1); }
  std::size_t output_count() const { return count * (collective.output_per_rank ? ranks : 1); }

  /// The size of the larger buffer.
  std::size_t bytes() const;

  /// Whether the rank has an input, and an output, in a call with that root. For ping_pong, an
  /// even root means that the even ranks send.
  bool sends(int rank, int its_root) const;
  bool receives(int rank, int its_root) const;

  /// Turns bytes per second into the rate on each rank's link, which rank counts can share.
  double bus_factor() const;
};

/// The cells that the options ask for, without those that make no sense, such as bxor of floats.
/// Throws UsageError if none is left.
std::vector<Cell> plan(const Options& options, int ranks);

}  // namespace bench
