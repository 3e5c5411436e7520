#pragma once

// Copies to and from memory that cores pass between them. Ranges must not overlap, and need no
// alignment.

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace rankwise::kernels {

inline constexpr std::size_t kCacheLine = 64;

/// Streamed stores bypass the caches, which pays for an output too large to stay in them.
enum class WriteMode : std::uint8_t { Cached, Streamed };

/// How to write the output, when that many ranks each touch `bytes` of a call's buffers. A
/// last-level cache has a few MiB for each core, and some tens in all.
inline WriteMode write_mode_for(std::size_t bytes, int ranks) {
  const bool fit = bytes < std::size_t{4} << 20 || bytes * ranks < std::size_t{32} << 20;
  return fit ? WriteMode::Cached : WriteMode::Streamed;
}

/// Below this, the C library's short cases win.
inline constexpr std::size_t kMinLoopBytes = 512;

/// `consumed` is `from` or null.
void copy_long(std::byte* to, const std::byte* from, std::size_t size, WriteMode mode,
               std::byte* consumed);

inline void copy(std::byte* to, const std::byte* from, std::size_t size,
                 WriteMode mode = WriteMode::Cached) {
  if (size >= kMinLoopBytes) return copy_long(to, from, size, mode, nullptr);
  asm("" : "+r"(size));  // Knowing a bound, GCC would inline a string instruction, which is slower.
  if (size > 0) std::memcpy(to, from, size);
}

/// As copy, for bytes that another core reads next.
inline void copy_and_demote(std::byte* to, const std::byte* from, std::size_t size) {
  kernels::copy(to, from, size);
#if defined(__x86_64__)
  // The reader finds these lines sooner in the shared cache. Fewer may share a flag's line, and
  // more take too long to move. A processor without the instruction ignores it.
  if (size < 256 || size > 1024) return;
  for (std::size_t at = 0; at < size; at += kCacheLine) asm volatile("cldemote %0" ::"m"(to[at]));
#endif
}

/// Whether writing a line that another core has only read is slower than fetching one that it has
/// modified. It is several times slower on an EPYC, and faster on a Xeon.
bool shared_lines_are_slow();

/// As copy and then disown, in one pass.
inline void copy_and_take_ownership(std::byte* to, std::byte* from, std::size_t size,
                                    WriteMode mode = WriteMode::Cached) {
  if (size < kMinLoopBytes) return kernels::copy(to, from, size);
  copy_long(to, from, size, mode, shared_lines_are_slow() ? from : nullptr);
}

/// For the only reader of bytes that another core wrote and will write again: may spoil them, with
/// a store to each line, so that the lines are no longer shared.
inline void take_ownership(std::byte* data, std::size_t size) {
  if (!shared_lines_are_slow()) return;
  for (std::size_t at = 0; at < size; at += kCacheLine) data[at] = {};
}

}  // namespace rankwise::kernels
