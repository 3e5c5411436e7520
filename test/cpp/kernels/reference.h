#pragma once

// What every reduction should give, one element at a time. It shares no code with the kernels, and
// converts the 16-bit floats by arithmetic where they use bit tricks.

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <vector>

#include "rankwise/buffer.h"

namespace rankwise::test {

using Bytes = std::vector<std::byte>;

template <int Mantissa>
struct ShortFloat {
  static constexpr int kBias = (1 << (14 - Mantissa)) - 1;
  static constexpr int kInfinity = 0x7fff >> Mantissa << Mantissa;

  std::uint16_t bits = 0;

  ShortFloat() = default;

  explicit ShortFloat(float value) {
    int magnitude = std::isnan(value) ? 0x7fff : kInfinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - kBias);
      const double steps = std::nearbyint(std::ldexp(std::fabs(value), Mantissa - exponent));
      magnitude = ((exponent + kBias - 1) << Mantissa) + static_cast<int>(steps);
      magnitude = std::min(magnitude, kInfinity);
    }
    bits = static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
  }

  explicit operator float() const {
    const int magnitude = bits & 0x7fff;
    if (magnitude > kInfinity) return std::numeric_limits<float>::quiet_NaN();
    const int exponent = std::max(magnitude >> Mantissa, 1);
    const auto steps = static_cast<float>(magnitude - ((exponent - 1) << Mantissa));
    const float value = magnitude == kInfinity ? std::numeric_limits<float>::infinity()
                                               : std::ldexp(steps, exponent - kBias - Mantissa);
    return bits >= 0x8000 ? -value : value;
  }
};

using Half = ShortFloat<10>;
using Brain = ShortFloat<7>;

inline bool step(ReduceOp op, bool a, bool b) {
  if (op == ReduceOp::Bxor) return a != b;
  return op == ReduceOp::Prod || op == ReduceOp::Min || op == ReduceOp::Band ? a && b : a || b;
}

template <std::integral T>
T step(ReduceOp op, T a, T b) {
  T result = 0;
  if (op == ReduceOp::Sum) __builtin_add_overflow(a, b, &result);
  if (op == ReduceOp::Prod) __builtin_mul_overflow(a, b, &result);
  if (op == ReduceOp::Min) result = std::min(a, b);
  if (op == ReduceOp::Max) result = std::max(a, b);
  if (op == ReduceOp::Band) result = a & b;
  if (op == ReduceOp::Bor) result = a | b;
  if (op == ReduceOp::Bxor) result = a ^ b;
  return result;
}

template <std::floating_point T>
T step(ReduceOp op, T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
  if (op == ReduceOp::Min) return std::min(a, b);
  if (op == ReduceOp::Max) return std::max(a, b);
  return op == ReduceOp::Prod ? a * b : a + b;
}

/// The textbook product, as NumPy has it. The standard library's treats infinities specially.
template <class T>
std::complex<T> step(ReduceOp op, std::complex<T> a, std::complex<T> b) {
  if (op != ReduceOp::Prod) return a + b;
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

template <class Stored, class Wide = Stored>
Bytes reduce_as(ReduceOp op, const std::vector<Bytes>& sources, int divisor) {
  Bytes out(sources[0].size());
  for (std::size_t at = 0; at < out.size(); at += sizeof(Stored)) {
    Wide total{};
    for (const Bytes& source : sources) {
      Stored stored{};
      std::memcpy(static_cast<void*>(&stored), &source[at], sizeof stored);
      const auto wide = static_cast<Wide>(stored);
      total = &source == sources.data() ? wide : step(op, total, wide);
    }
    if constexpr (!std::is_integral_v<Wide>) {
      if (op == ReduceOp::Avg) total /= static_cast<decltype(std::real(total))>(divisor);
    }
    const auto result = static_cast<Stored>(total);
    std::memcpy(&out[at], &result, sizeof result);
  }
  return out;
}

struct Format {
  DType dtype;
  Bytes (*reduce)(ReduceOp op, const std::vector<Bytes>& sources, int divisor);
  int mantissa = 0;  ///< Stored bits; 0 unless it is floating-point.
  std::size_t parts = 1;

  std::size_t part_size() const { return dtype.size() / parts; }
  std::uint64_t sign() const { return std::uint64_t{1} << (8 * part_size() - 1); }
  std::uint64_t infinity() const { return (sign() - 1) >> mantissa << mantissa; }

  bool allows(ReduceOp op) const {
    if (op == ReduceOp::Avg) return mantissa > 0;
    if (op == ReduceOp::Min || op == ReduceOp::Max) return parts == 1;
    return op == ReduceOp::Sum || op == ReduceOp::Prod || mantissa == 0;
  }
};

/// By DType::Code.
inline constexpr std::array<Format, DType::Opaque> kFormats = {{
    {DType::Bool, reduce_as<std::uint8_t, bool>},
    {DType::Int8, reduce_as<std::int8_t>},
    {DType::Int16, reduce_as<std::int16_t>},
    {DType::Int32, reduce_as<std::int32_t>},
    {DType::Int64, reduce_as<std::int64_t>},
    {DType::UInt8, reduce_as<std::uint8_t>},
    {DType::UInt16, reduce_as<std::uint16_t>},
    {DType::UInt32, reduce_as<std::uint32_t>},
    {DType::UInt64, reduce_as<std::uint64_t>},
    {DType::Float16, reduce_as<Half, float>, 10},
    {DType::BFloat16, reduce_as<Brain, float>, 7},
    {DType::Float32, reduce_as<float>, 23},
    {DType::Float64, reduce_as<double>, 52},
    {DType::Complex64, reduce_as<std::complex<float>>, 23, 2},
    {DType::Complex128, reduce_as<std::complex<double>>, 52, 2},
}};

}  // namespace rankwise::test
