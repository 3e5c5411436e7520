#pragma once

#include <cstddef>

#include "kernels/copy.h"
#include "rankwise/buffer.h"

namespace rankwise::kernels {

/// Combines `sources` element by element, from first to last, and writes the result to `out` and,
/// unless it is null, to `copy`. Either may be one of the sources; other overlap is not allowed.
/// Nothing needs to be aligned.
struct Reduction {
  const std::byte* const* sources;
  int source_count;
  std::size_t count;
  std::byte* out;
  std::byte* copy;
  int divisor;  ///< What `Avg` divides by.
  WriteMode copy_mode = WriteMode::Cached;
  std::size_t start =
      0;  ///< The bytes to skip. A kernel streams only if a line of `copy` starts there.
};

bool can_reduce(DType dtype, ReduceOp op);

/// Runs the best kernel. The pair must pass can_reduce.
void reduce(DType dtype, ReduceOp op, const Reduction& reduction);

/// Converts between float32 and `half`, which is float16 or bfloat16, as the kernels do. The
/// floats to be narrowed must be widened halves, or have been computed from them.
void widen(DType half, const std::byte* from, std::byte* to, std::size_t count);
void narrow(DType half, const std::byte* from, std::byte* to, std::size_t count);

}  // namespace rankwise::kernels
