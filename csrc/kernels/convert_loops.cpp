// Conversions between float32 and the 16-bit floats, compiled once per instruction set.

#include "kernels/isa_dispatch.h"
#include "kernels/simd_types.h"

namespace rankwise::kernels {
namespace {

/// Unlike BFloat16, it keeps the elements in their order.
struct OrderedBFloat16 {
  static Floats widen(Halves stored) {
    return bits<Floats>(__builtin_convertvector(stored, Words) << 16);
  }
  static Halves narrow(Floats wide) {
    return __builtin_convertvector(BFloat16::round(wide) >> 16, Halves);
  }
};

template <class From, class To, To (*Convert)(From)>
void convert_all(const std::byte* from, std::byte* to, std::size_t count) {
  constexpr std::size_t kLanes = sizeof(Floats) / sizeof(float);
  const auto block = [&](std::size_t at, std::size_t lanes) {
    From source{};
    std::memcpy(&source, from + at * sizeof source[0], lanes * sizeof source[0]);
    const To result = Convert(source);
    std::memcpy(to + at * sizeof result[0], &result, lanes * sizeof result[0]);
  };
  std::size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) block(at, kLanes);
  if (at < count) block(at, count - at);
}

template <class Lanes>
void convert_as(bool widens, const std::byte* from, std::byte* to, std::size_t count) {
  if (widens) return convert_all<Halves, Floats, Lanes::widen>(from, to, count);
  convert_all<Floats, Halves, Lanes::narrow>(from, to, count);
}

}  // namespace

void RANKWISE_SET::convert(DType::Code half, bool widens, const std::byte* from, std::byte* to,
                           std::size_t count) {
  if (half == DType::Float16) return convert_as<Float16>(widens, from, to, count);
  convert_as<OrderedBFloat16>(widens, from, to, count);
}

}  // namespace rankwise::kernels
