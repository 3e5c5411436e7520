#include "kernels/isa_dispatch.h"

#include <vector>

#include "rankwise/runtime.h"

namespace rankwise::kernels {
namespace {

std::vector<InstructionSet> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<InstructionSet> sets;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512::find, avx512::copy, avx512::convert});
  }
  // Every processor with AVX2 has the F16C conversions too.
  if (__builtin_cpu_supports("avx2"))
    sets.push_back({"avx2", avx2::find, avx2::copy, avx2::convert});
  sets.push_back({"sse2", baseline::find, baseline::copy, baseline::convert});
  return sets;
#else
  return {{"neon", baseline::find, baseline::copy, baseline::convert}};
#endif
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace rankwise::kernels

std::string_view rankwise::simd_level() { return kernels::instruction_sets().front().name; }
