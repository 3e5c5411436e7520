#pragma once

// Which shapes the buffers of one call may have, and which of them the ranks compare.

#include <cstdint>
#include <utility>

#include "rankwise/op.h"

namespace rankwise::group {

/// Returns false for flat buffers, and for flat inputs that are gathered into a row each.
inline bool needs_shape_check(const Op& op, int size) {
  if (op.input.shape.size() > 1 || !op.parts.empty()) return true;
  const auto output = op.output.shape;
  if (output.size() < 2) return false;
  return op.kind != OpKind::AllGather || output.size() > 2 || output[0] != size ||
         std::cmp_not_equal(output[1], op.input.count);
}

/// Call it once a collective's counts are checked. It throws std::invalid_argument if the output's
/// shape would scramble the result. Returns the code of the shape that ranks compare, which in a
/// scatter is that of one part.
std::uint64_t check_shapes(const Op& op, int size, bool is_root);

/// Throws std::invalid_argument unless the buffer's shape, if it has one, fits its count.
void check_shape(const Op& op, const ConstBuffer& buffer);

}  // namespace rankwise::group
