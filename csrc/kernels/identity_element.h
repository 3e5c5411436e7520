#pragma once

#include <cstddef>
#include <span>

#include "rankwise/buffer.h"

namespace rankwise::kernels {

/// Fills `out` with the operator's identity element, such as 0 for a sum, 1 for a
/// product, or infinity for a minimum. The pair must pass can_reduce.
void fill_with_identity(DType dtype, ReduceOp op, std::span<std::byte> out);

}  // namespace rankwise::kernels
