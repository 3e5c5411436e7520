#pragma once

// Ranks compare an array's shape as a code of 60 bits, in which only dimensions longer than 1
// count. A flat array has at most one of those, or no elements. Its code is 0, which matches any
// shape.

#include <cstdint>
#include <span>
#include <string>

namespace rankwise::backends {

using Dimensions = std::span<const std::int64_t>;

inline constexpr int kShapeBits = 60;

/// As shape_code, for an array that has two or more dimensions.
std::uint64_t encode_dimensions(Dimensions dimensions);

inline std::uint64_t shape_code(Dimensions dimensions) {
  return dimensions.size() < 2 ? 0 : encode_dimensions(dimensions);
}

inline bool shapes_meet(std::uint64_t a, std::uint64_t b) { return a == b || a == 0 || b == 0; }

/// Returns " of shape (2, 3)", without the first `skipped` dimensions, or nothing for a flat array.
std::string describe_shape(std::uint64_t code, int skipped = 0);

}  // namespace rankwise::backends
