#pragma once

#include <bit>
#include <cstddef>
#include <span>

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

/// What a reduction computes. For one stage of a call, it may differ from the signature's.
struct Arithmetic {
  DType dtype;
  ReduceOp op = ReduceOp::Sum;
  int divisor = 1;  ///< What `Avg` divides by.

  /// Combines the sources, in order, into `out`. That may be one of them.
  void apply(std::span<const std::byte* const> sources, std::span<std::byte> out,
             std::byte* copy = nullptr, WriteMode copy_mode = {}) const {
    const std::size_t count = out.size() >> std::countr_zero(dtype.size());
    reduce(dtype, op,
           {sources.data(), static_cast<int>(sources.size()), count, out.data(), copy, divisor,
            copy_mode});
  }

  /// For a stage whose result is combined further.
  Arithmetic partial() const { return {dtype, op == ReduceOp::Avg ? ReduceOp::Sum : op}; }

  /// Whether a partial result would be rounded to fewer bits than a kernel accumulates in.
  bool loses_bits() const {
    return (dtype == DType::Float16 || dtype == DType::BFloat16) && op != ReduceOp::Min &&
           op != ReduceOp::Max;
  }

  /// The same on operands that have been widened, if it loses bits.
  Arithmetic widened() const { return {loses_bits() ? DType::Float32 : dtype, op, divisor}; }
};

/// Converts between float32 and `half`, which is float16 or bfloat16, as the kernels do. The
/// floats to be narrowed must be widened halves, or have been computed from them.
void widen(DType half, const std::byte* from, std::byte* to, std::size_t count);
void narrow(DType half, const std::byte* from, std::byte* to, std::size_t count);

}  // namespace rankwise::kernels
