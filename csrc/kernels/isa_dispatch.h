#pragma once

#include <span>
#include <string_view>

#include "kernels/copy.h"
#include "kernels/reduce.h"

namespace rankwise::kernels {

using Kernel = void (*)(const Reduction&);

/// The loops for one instruction set. All sets give the same values.
struct InstructionSet {
  std::string_view name;
  Kernel (*find)(DType::Code, ReduceOp);  ///< Null where the operator does not apply.
  /// `consumed` is `from` or null.
  void (*copy)(std::byte* to, const std::byte* from, std::size_t size, WriteMode,
               std::byte* consumed);
  void (*convert)(DType::Code half, bool widens, const std::byte* from, std::byte* to,
                  std::size_t count);
};

/// Those that this processor can run, best first.
std::span<const InstructionSet> instruction_sets();

// The build compiles the files named *_loops.cpp once for each of these namespaces, which
// it names through RANKWISE_SET.
#define RANKWISE_DECLARE_SET(set)                                                   \
  namespace set {                                                                   \
  void convert(DType::Code half, bool widens, const std::byte* from, std::byte* to, \
               std::size_t count);                                                  \
  Kernel find(DType::Code code, ReduceOp op);                                       \
  void copy(std::byte* to, const std::byte* from, std::size_t size, WriteMode mode, \
            std::byte* consumed);                                                   \
  }
RANKWISE_DECLARE_SET(avx512)
RANKWISE_DECLARE_SET(avx2)
RANKWISE_DECLARE_SET(baseline)
#undef RANKWISE_DECLARE_SET

}  // namespace rankwise::kernels
