#pragma once

// Copies to and from memory that cores pass between them. Ranges must not overlap, and need no
// alignment.

#include <cstddef>
#include <cstdint>

namespace rankwise::kernels {

inline constexpr std::size_t kCacheLine = 64;

/// Streamed stores bypass the caches, which pays for an output too large to stay in them.
enum class Stores : std::uint8_t { Cached, Streamed };

void copy(std::byte* to, const std::byte* from, std::size_t size, Stores stores = Stores::Cached);

/// As copy and then disown, in one pass.
void consume(std::byte* to, std::byte* from, std::size_t size, Stores stores = Stores::Cached);

/// For the only reader of bytes that another core wrote and will write again: spoils them, with a
/// store to each line. A line that both cores have only read since is shared, and writing shared
/// lines is several times slower than fetching ones that a single core has modified.
inline void disown(std::byte* data, std::size_t size) {
  for (std::size_t at = 0; at < size; at += kCacheLine) data[at] = {};
}

}  // namespace rankwise::kernels
