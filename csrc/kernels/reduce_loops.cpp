// The reduction loops, compiled once per instruction set.

#include <type_traits>

#include "kernels/isa_dispatch.h"
#include "kernels/simd_types.h"
#include "kernels/vector_writes.h"

namespace rankwise::kernels {
namespace {

template <ReduceOp Op, class V>
V combine(V a, V b) {
  if constexpr (std::is_same_v<V, BFloat16::Wide>) {
    return {combine<Op>(a.even, b.even), combine<Op>(a.odd, b.odd)};
  } else if constexpr (Op == ReduceOp::Sum || Op == ReduceOp::Avg) {
    return a + b;
  } else if constexpr (Op == ReduceOp::Prod) {
    return a * b;
  } else if constexpr (Op == ReduceOp::Min) {
    // A NaN in `a` stays because the comparison fails, and one in `b` is taken.
    return ((b < a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (Op == ReduceOp::Max) {
    return ((b > a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (Op == ReduceOp::Band) {
    return a & b;
  } else if constexpr (Op == ReduceOp::Bor) {
    return a | b;
  } else {
    return a ^ b;
  }
}

template <class V>
V divide(V sum, int divisor) {
  if constexpr (std::is_same_v<V, BFloat16::Wide>) {
    return {divide(sum.even, divisor), divide(sum.odd, divisor)};
  } else {
    return sum / static_cast<std::remove_cvref_t<decltype(sum[0])>>(divisor);
  }
}

/// Reads `size` bytes into a vector and leaves the rest zero. A constant size becomes one load.
template <class Stored>
[[gnu::always_inline]] inline Stored load(const std::byte* from, std::size_t size) {
#if defined(__AVX512BW__)
  if (size < sizeof(Stored)) {
    const __mmask64 mask = (std::uint64_t{1} << size) - 1;
    if constexpr (sizeof(Stored) == 64) return bits<Stored>(_mm512_maskz_loadu_epi8(mask, from));
    if constexpr (sizeof(Stored) == 32) return bits<Stored>(_mm256_maskz_loadu_epi8(mask, from));
  }
#endif
  Stored stored{};
  std::memcpy(&stored, from, size);
  return stored;
}

template <class Stored>
[[gnu::always_inline]] inline void store_part(std::byte* to, Stored stored, std::size_t size) {
#if defined(__AVX512BW__)
  if (size < sizeof(Stored)) {
    const __mmask64 mask = (std::uint64_t{1} << size) - 1;
    if constexpr (sizeof(Stored) == 64)
      return _mm512_mask_storeu_epi8(to, mask, bits<__m512i>(stored));
    if constexpr (sizeof(Stored) == 32)
      return _mm256_mask_storeu_epi8(to, mask, bits<__m256i>(stored));
  }
#endif
  std::memcpy(to, &stored, size);
}

/// Reduces `Count` vectors of `size` bytes each, starting at byte `at`. Several are whole ones.
template <class Lanes, ReduceOp Op, std::size_t Count>
[[gnu::always_inline]] inline void reduce_block(const Reduction& job, std::size_t at,
                                                std::size_t size) {
  using Stored = typename Lanes::Stored;
  typename Lanes::Wide total[Count];
  for (std::size_t v = 0; v < Count; ++v) {
    total[v] = Lanes::widen(load<Stored>(job.sources[0] + at + v * size, size));
  }
  for (int source = 1; source < job.source_count; ++source) {
    const std::byte* from = job.sources[source] + at;
    for (std::size_t v = 0; v < Count; ++v) {
      total[v] = combine<Op>(total[v], Lanes::widen(load<Stored>(from + v * size, size)));
    }
  }
  // Rolled, this would keep the totals in memory.
#pragma GCC unroll 4
  for (std::size_t v = 0; v < Count; ++v) {
    if constexpr (Op == ReduceOp::Avg) total[v] = divide(total[v], job.divisor);
    const Stored result = Lanes::narrow(total[v]);
    store_part(job.out + at + v * size, result, size);
    if (job.copy == nullptr) continue;
    if constexpr (Count > 1) {
      store(job.copy + at + v * size, result, job.copy_mode);
    } else {
      store_part(job.copy + at, result, size);
    }
  }
}

/// `Parts` lanes make one of the caller's elements.
template <class Lanes, ReduceOp Op, std::size_t Parts = 1>
void reduce_all(const Reduction& reduction) {
  constexpr std::size_t kStep = sizeof(typename Lanes::Stored);
  constexpr std::size_t kUnroll = 4;
  constexpr std::size_t kBlock = kUnroll * kStep;
  const Reduction job = reduction;  // A local copy, which the stores cannot alias.
  const std::size_t bytes = job.count * Parts * sizeof(typename Lanes::Element);
  std::size_t at = job.start;
  for (; at + kBlock <= bytes; at += kBlock) {
    reduce_block<Lanes, Op, kUnroll>(job, at, kStep);
  }
  finish(job.copy_mode);
  for (; at + kStep <= bytes; at += kStep) reduce_block<Lanes, Op, 1>(job, at, kStep);
  if (at < bytes) reduce_block<Lanes, Op, 1>(job, at, bytes - at);
}

template <class Lanes, ReduceOp... Ops>
Kernel one_of(ReduceOp op) {
  Kernel kernel = nullptr;
  ((kernel = op == Ops ? reduce_all<Lanes, Ops> : kernel), ...);
  return kernel;
}

using enum ReduceOp;

/// Only order depends on the sign. The rest is done unsigned, where overflow wraps.
template <class T>
Kernel for_integer(ReduceOp op) {
  if (op == Min || op == Max) return one_of<Plain<T>, Min, Max>(op);
  return one_of<Plain<std::make_unsigned_t<T>>, Sum, Prod, Band, Bor, Bxor>(op);
}

template <class Lanes>
Kernel for_float(ReduceOp op) {
  return one_of<Lanes, Sum, Avg, Prod, Min, Max>(op);
}

template <class T>
Kernel for_complex(ReduceOp op) {
  if (op == Sum) return reduce_all<Plain<T>, Sum, 2>;
  if (op == Avg) return reduce_all<Plain<T>, Avg, 2>;
  return one_of<Complex<T>, Prod>(op);
}

Kernel for_bool(ReduceOp op) {
  if (op == Sum || op == Max) op = Bor;
  if (op == Prod || op == Min) op = Band;
  return one_of<Boolean, Band, Bor, Bxor>(op);
}

}  // namespace

Kernel RANKWISE_SET::find(DType::Code code, ReduceOp op) {
  using Finder = Kernel (*)(ReduceOp);
  constexpr Finder kByCode[DType::Opaque] = {
      for_bool,
      for_integer<std::int8_t>,
      for_integer<std::int16_t>,
      for_integer<std::int32_t>,
      for_integer<std::int64_t>,
      for_integer<std::uint8_t>,
      for_integer<std::uint16_t>,
      for_integer<std::uint32_t>,
      for_integer<std::uint64_t>,
      for_float<Float16>,
      for_float<BFloat16>,
      for_float<Plain<float>>,
      for_float<Plain<double>>,
      for_complex<float>,
      for_complex<double>,
  };
  return code < DType::Opaque ? kByCode[code](op) : nullptr;
}

}  // namespace rankwise::kernels
