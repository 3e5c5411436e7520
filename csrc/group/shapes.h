#pragma once

// Which shapes the buffers of one call may have, and which of them the ranks compare.

#include <cstdint>

#include "rankwise/op.h"

namespace rankwise::group {

inline bool has_shapes(const Op& op) {
  return op.input.shape.size() > 1 || op.output.shape.size() > 1 || !op.parts.empty();
}

/// For a collective whose counts are valid. Throws std::invalid_argument if its output is shaped so
/// that the result would be scrambled. Returns the code of the shape that ranks compare; in a
/// scatter that is the shape of one part.
std::uint64_t check_shapes(const Op& op, int size, bool is_root);

/// Throws std::invalid_argument unless the buffer's shape, if it has one, fits its count.
void check_shape(const Op& op, const ConstBuffer& buffer);

}  // namespace rankwise::group
