#include "kernels/identity_element.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace rankwise::kernels {
namespace {

/// Bit patterns of a dtype, or of the real part of a complex one.
struct Extremes {
  std::uint64_t one;
  std::uint64_t highest;
  std::uint64_t lowest;
};

Extremes extremes_of(DType dtype) {
  const std::uint64_t sign = std::uint64_t{1} << (8 * std::min<std::size_t>(dtype.size(), 8) - 1);
  const auto of_float = [&](std::uint64_t one, std::uint64_t infinity) {
    return Extremes{one, infinity, infinity | sign};
  };
  switch (dtype.code()) {
    case DType::Bool:
      return {1, 1, 0};
    case DType::Int8:
    case DType::Int16:
    case DType::Int32:
    case DType::Int64:
      return {1, sign - 1, sign};
    case DType::Float16:
      return of_float(0x3c00, 0x7c00);
    case DType::BFloat16:
      return of_float(0x3f80, 0x7f80);
    case DType::Float32:
    case DType::Complex64:
      return of_float(0x3f80'0000, 0x7f80'0000);
    case DType::Float64:
    case DType::Complex128:
      return of_float(0x3ff0'0000'0000'0000, 0x7ff0'0000'0000'0000);
    default:
      return {1, ~std::uint64_t{0}, 0};
  }
}

}  // namespace

void fill_with_identity(DType dtype, ReduceOp op, std::span<std::byte> out) {
  const Extremes extremes = extremes_of(dtype);
  std::array<std::uint64_t, 2> element{};  // The processor is little-endian.
  if (op == ReduceOp::Prod) element[0] = extremes.one;
  if (op == ReduceOp::Min) element[0] = extremes.highest;
  if (op == ReduceOp::Max) element[0] = extremes.lowest;
  if (op == ReduceOp::Band) element[0] = extremes.highest | extremes.lowest;
  for (std::size_t at = 0; at < out.size(); at += dtype.size()) {
    std::memcpy(&out[at], element.data(), dtype.size());
  }
}

}  // namespace rankwise::kernels
