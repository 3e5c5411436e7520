// The copying loops, compiled once per instruction set.

#include "kernels/isa_dispatch.h"
#include "kernels/simd_types.h"
#include "kernels/vector_writes.h"

namespace rankwise::kernels {
namespace {

using Block = Vector<long long>;

/// Copies the whole lines of `to` from byte `at` on, and returns where they end.
template <WriteMode How, bool Consumes>
std::size_t copy_lines(std::byte* to, const std::byte* from, std::size_t at, std::size_t size,
                       std::byte* consumed) {
#pragma GCC unroll 2
  for (; at + kCacheLine <= size; at += kCacheLine) {
    for (std::size_t part = 0; part < kCacheLine; part += sizeof(Block)) {
      Block block;
      std::memcpy(&block, from + at + part, sizeof block);
      // Hides the value, so that the compiler does not turn the loop back into memcpy.
#if defined(__x86_64__)
      asm("" : "+v"(block));
#endif
      store(to + at + part, block, How);
    }
    if constexpr (Consumes) consumed[at] = {};
  }
  finish(How);
  return at;
}

}  // namespace

void RANKWISE_SET::copy(std::byte* to, const std::byte* from, std::size_t size, WriteMode mode,
                        std::byte* consumed) {
  using enum WriteMode;
  const std::size_t to_line = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine;
  const std::size_t head = to_line < size ? to_line : size;
  if (head > 0) std::memcpy(to, from, head);
  const auto loop = mode == Streamed
                        ? (consumed ? copy_lines<Streamed, true> : copy_lines<Streamed, false>)
                        : (consumed ? copy_lines<Cached, true> : copy_lines<Cached, false>);
  const std::size_t end = loop(to, from, head, size, consumed);
  if (end < size) std::memcpy(to + end, from + end, size - end);
}

}  // namespace rankwise::kernels
