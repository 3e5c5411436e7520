#pragma once

// How each dtype is loaded into a vector, and stored again. Only the loops include this. They are
// compiled once per instruction set, so everything has internal linkage: the linker must not give
// one set's copy of a function to another.

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace rankwise::kernels {
namespace {

#if defined(__AVX512BW__)
inline constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr std::size_t kVectorBytes = 32;
#else
inline constexpr std::size_t kVectorBytes = 16;
#endif

template <class T, std::size_t Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = T;
};

template <class T, std::size_t Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

using Floats = Vector<float>;
using Words = Vector<std::uint32_t>;
using Halves = Vector<std::uint16_t, kVectorBytes / 2>;

template <class To, class From>
To bits(From value) {
  return __builtin_bit_cast(To, value);
}

/// `Stored` is a vector as it lies in memory, and `Wide` is what arithmetic is done on.
template <class T>
struct Plain {
  using Element = T;
  using Stored = Vector<T>;
  using Wide = Vector<T>;
  static Wide widen(Stored stored) { return stored; }
  static Stored narrow(Wide wide) { return wide; }
};

struct Boolean : Plain<std::uint8_t> {
  static Wide widen(Stored stored) { return bits<Wide>(stored != 0) & 1; }
};

/// Two to a word. Keeping the even and odd elements apart needs shifts and masks but no shuffle.
struct BFloat16 {
  using Element = std::uint16_t;
  using Stored = Words;
  struct Wide {
    Floats even, odd;
  };

  static Wide widen(Stored stored) {
    return {bits<Floats>(stored << 16), bits<Floats>(stored & 0xffff0000U)};
  }

  static Stored narrow(Wide wide) {
    return round(wide.even) >> 16 | (round(wide.odd) & 0xffff0000U);
  }

  /// To nearest even, in the upper half. A NaN needs no care: it came from a bfloat16 or is the
  /// default NaN, so its lower half is zero and nothing carries.
  static Words round(Floats value) {
    const auto word = bits<Words>(value);
    return word + 0x7fff + (word >> 16 & 1);
  }
};

struct Float16 {
  using Element = std::uint16_t;
  using Stored = Halves;
  using Wide = Floats;

#if defined(__AVX512BW__)
  // The masked forms compile to the same instruction, and avoid a false warning from GCC 12.
  static Wide widen(Stored stored) { return _mm512_maskz_cvtph_ps(0xffff, bits<__m256i>(stored)); }
  static Stored narrow(Wide wide) {
    return bits<Stored>(_mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__)
  static Wide widen(Stored stored) { return _mm256_cvtph_ps(bits<__m128i>(stored)); }
  static Stored narrow(Wide wide) {
    return bits<Stored>(_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__aarch64__)
  static Wide widen(Stored stored) { return vcvt_f32_f16(bits<float16x4_t>(stored)); }
  static Stored narrow(Wide wide) { return bits<Stored>(vcvt_f16_f32(wide)); }
#else
  static Wide widen(Stored stored) {
    const auto half = __builtin_convertvector(stored, Words);
    const Words shifted = (half & 0x7fff) << 13;
    // The multiplication moves the exponent's bias from 15 to 127, for subnormals too.
    const auto finite = bits<Words>(bits<Floats>(shifted) * 0x1p112F);
    const Words magnitude = (half & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
    return bits<Floats>(magnitude | (half & 0x8000) << 16);
  }

  static Stored narrow(Wide wide) {
    const Words magnitude = bits<Words>(wide) & 0x7fffffff;
    const Words normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Next to 0.5, a float's last bit is worth 2^-24: the sum rounds to whole subnormal steps.
    const Words subnormal = bits<Words>(bits<Floats>(magnitude) + 0.5F) - 0x3f000000;
    Words half = magnitude < (113U << 23) ? subnormal : normal;
    half = magnitude >= (143U << 23) ? Words{} + 0x7c00 : half;
    half = magnitude > 0x7f800000 ? (magnitude >> 13 & 0x3ff) | 0x7e00 : half;
    return __builtin_convertvector(half | (bits<Words>(wide) >> 16 & 0x8000), Stored);
  }
#endif
};

/// One number at a time. Only the product needs this: sums treat the parts as plain floats.
template <class T>
struct Complex {
  struct Element {
    T real, imag;
    friend Element operator*(Element a, Element b) {
      return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    }
  };
  using Stored = Element;
  using Wide = Element;
  static Wide widen(Stored stored) { return stored; }
  static Stored narrow(Wide wide) { return wide; }
};

}  // namespace
}  // namespace rankwise::kernels
