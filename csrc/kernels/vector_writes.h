#pragma once

// How the loops store. As in lanes.h, everything has internal linkage.

#include "kernels/copy.h"
#include "kernels/simd_types.h"

namespace rankwise::kernels {
namespace {

/// To be streamed, `to` must be a multiple of the value's size.
template <class Value>
[[gnu::always_inline]] inline void store(std::byte* to, Value value,
                                         [[maybe_unused]] WriteMode how) {
#if defined(__x86_64__)
  if (how == WriteMode::Streamed) {
    if constexpr (sizeof value == 64) {
      return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bits<__m512i>(value));
    } else if constexpr (sizeof value == 32) {
      return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bits<__m256i>(value));
    } else if constexpr (sizeof value == 16) {
      return _mm_stream_si128(reinterpret_cast<__m128i*>(to), bits<__m128i>(value));
    }
  }
#endif
  std::memcpy(to, &value, sizeof value);
}

/// Ends a loop of stores. No release store would order streamed ones.
inline void finish([[maybe_unused]] WriteMode how) {
#if defined(__x86_64__)
  if (how == WriteMode::Streamed) _mm_sfence();
#endif
}

}  // namespace
}  // namespace rankwise::kernels
