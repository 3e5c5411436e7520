#include "kernels/copy.h"

#include "kernels/isa_dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace rankwise::kernels {

namespace {

/// Zen 5's string instruction writes whole lines without fetching them first. From 16 KiB on it
/// beats the loops by 10 to 40%, and makes taking ownership needless.
bool prefers_string_instruction() {
#if defined(__x86_64__)
  constexpr unsigned kZen5 = 0x1a;
  unsigned version = 0;
  unsigned unused = 0;
  __get_cpuid(1, &version, &unused, &unused, &unused);
  return __builtin_cpu_is("amd") && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= kZen5;
#else
  return false;
#endif
}

}  // namespace

void copy_long(std::byte* to, const std::byte* from, std::size_t size, WriteMode mode,
               std::byte* consumed) {
  static const auto loop = instruction_sets().front().copy;
  static const std::size_t min_string_bytes = prefers_string_instruction() ? 16 << 10 : SIZE_MAX;
  if (size < min_string_bytes || mode == WriteMode::Streamed)
    return loop(to, from, size, mode, consumed);
#if defined(__x86_64__)
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
#endif
}

bool shared_lines_are_slow() {
#if defined(__x86_64__)
  return !__builtin_cpu_is("intel");
#else
  return true;
#endif
}

}  // namespace rankwise::kernels
