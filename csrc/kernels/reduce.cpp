#include "kernels/reduce.h"

#include <array>
#include <cstdint>
#include <vector>

#include "rankwise/runtime.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace rankwise::kernels {

// Each is loops.cpp, compiled for one instruction set.
Kernel find_avx512(DType::Code code, ReduceOp op);
Kernel find_avx2(DType::Code code, ReduceOp op);
Kernel find_baseline(DType::Code code, ReduceOp op);

namespace {

#if defined(__x86_64__)

std::vector<InstructionSet> detect() {
  __builtin_cpu_init();
  std::vector<InstructionSet> sets;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", find_avx512});
  }
  // Every processor with AVX2 has the F16C conversions too.
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", find_avx2});
  sets.push_back({"sse2", find_baseline});
  return sets;
}

constexpr std::uint64_t kModeBits = 0xe040;  // Flush to zero, rounding, denormals are zero.
std::uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(std::uint64_t value) { _mm_setcsr(static_cast<unsigned>(value)); }

#else

std::vector<InstructionSet> detect() { return {{"neon", find_baseline}}; }

constexpr std::uint64_t kModeBits = 0x3c80000;  // Default NaN, flush to zero, rounding.
std::uint64_t float_control() {
  std::uint64_t value = 0;
  asm volatile("mrs %0, fpcr" : "=r"(value));
  return value;
}
void set_float_control(std::uint64_t value) { asm volatile("msr fpcr, %0" : : "r"(value)); }

#endif

constexpr std::size_t kOps = static_cast<std::size_t>(ReduceOp::Bxor) + 1;

Kernel best_kernel(DType dtype, ReduceOp op) {
  static const auto table = [] {
    std::array<std::array<Kernel, kOps>, DType::Opaque + 1> kernels{};
    for (std::uint32_t code = 0; code < DType::Opaque; ++code) {
      for (std::size_t index = 0; index < kOps; ++index) {
        kernels[code][index] = instruction_sets().front().find(static_cast<DType::Code>(code),
                                                               static_cast<ReduceOp>(index));
      }
    }
    return kernels;
  }();
  const auto index = static_cast<std::size_t>(op);
  return index < kOps ? table[dtype.code()][index] : nullptr;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

bool can_reduce(DType dtype, ReduceOp op) { return best_kernel(dtype, op) != nullptr; }

void reduce(DType dtype, ReduceOp op, const Reduction& reduction) {
  // A rank that flushes denormals, as some frameworks can, must still get everyone else's bits.
  const std::uint64_t control = float_control();
  const bool unusual = (control & kModeBits) != 0;
  if (unusual) set_float_control(control & ~kModeBits);
  best_kernel(dtype, op)(reduction);
  if (unusual) set_float_control(control);
}

}  // namespace rankwise::kernels

std::string_view rankwise::simd_level() { return kernels::instruction_sets().front().name; }
