#pragma once

// Copies to and from memory that cores pass between them. Ranges must not overlap, and need no
// alignment.

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace rankwise::kernels {

inline constexpr std::size_t kCacheLine = 64;

/// Streamed stores bypass the caches, which pays for an output too large to stay in them.
enum class Stores : std::uint8_t { Cached, Streamed };

/// How to write the output, when that many ranks each touch `bytes` of a call's buffers. A
/// last-level cache has a few MiB for each core, and some tens in all.
inline Stores stores_for(std::size_t bytes, int ranks) {
  const bool fit = bytes < std::size_t{4} << 20 || bytes * ranks < std::size_t{32} << 20;
  return fit ? Stores::Cached : Stores::Streamed;
}

/// Below this, the C library's short cases win.
inline constexpr std::size_t kMinLoopBytes = 512;

/// `consumed` is `from` or null.
void copy_long(std::byte* to, const std::byte* from, std::size_t size, Stores stores,
               std::byte* consumed);

inline void copy(std::byte* to, const std::byte* from, std::size_t size,
                 Stores stores = Stores::Cached) {
  if (size >= kMinLoopBytes) return copy_long(to, from, size, stores, nullptr);
  if (size > 0) std::memcpy(to, from, size);
}

/// As copy and then disown, in one pass.
inline void consume(std::byte* to, std::byte* from, std::size_t size,
                    Stores stores = Stores::Cached) {
  if (size >= kMinLoopBytes) return copy_long(to, from, size, stores, from);
  kernels::copy(to, from, size);
}

/// For the only reader of bytes that another core wrote and will write again: spoils them, with a
/// store to each line. A line that both cores have only read since is shared, and writing shared
/// lines is several times slower than fetching ones that a single core has modified.
inline void disown(std::byte* data, std::size_t size) {
  for (std::size_t at = 0; at < size; at += kCacheLine) data[at] = {};
}

}  // namespace rankwise::kernels
