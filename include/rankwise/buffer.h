#pragma once

#include <bit>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "rankwise/export.h"

namespace rankwise {

/// `Avg` needs a floating-point or complex type, the bitwise operators an integer or bool, and
/// `Min` and `Max` anything but complex.
enum class ReduceOp : std::uint8_t { Sum, Avg, Prod, Min, Max, Band, Bor, Bxor };

/// "sum", "avg" and so on.
RANKWISE_API std::string_view to_string(ReduceOp op);

/// The inverse of to_string. Letter case and surrounding spaces do not matter.
RANKWISE_API ReduceOp parse_reduce_op(std::string_view name);

/// An element type: one that can be reduced, or an opaque one that can only be moved.
class RANKWISE_API DType {
 public:
  enum Code : std::uint32_t {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Float16,
    BFloat16,
    Float32,
    Float64,
    Complex64,
    Complex128,
    Opaque,
  };

  constexpr DType(Code code = UInt8) : id_(code), size_(kSizes[code]) {}

  /// The reducible type of that name and size, or else an opaque one. Ranks agree on an opaque
  /// type when both its name and its size are equal, and errors call it by that name.
  static DType named(std::string_view name, std::size_t size);

  template <class T>
  static constexpr DType of() {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>);
    if constexpr (std::is_same_v<T, bool>) {
      return Bool;
    } else if constexpr (std::is_same_v<T, std::byte> || std::is_same_v<T, char>) {
      return UInt8;
    } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
      return static_cast<Code>((std::is_signed_v<T> ? Int8 : UInt8) + std::countr_zero(sizeof(T)));
    } else if constexpr (std::is_same_v<T, float>) {
      return Float32;
    } else if constexpr (std::is_same_v<T, double>) {
      return Float64;
    } else if constexpr (std::is_same_v<T, std::complex<float>>) {
      return Complex64;
    } else if constexpr (std::is_same_v<T, std::complex<double>>) {
      return Complex128;
    } else {
      return {Opaque, sizeof(T)};
    }
  }

  constexpr Code code() const { return id_ < Opaque ? static_cast<Code>(id_) : Opaque; }
  constexpr std::size_t size() const { return size_; }
  std::string name() const;

  friend constexpr bool operator==(DType, DType) = default;

 private:
  static constexpr std::uint8_t kSizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16, 1};

  constexpr DType(std::uint32_t id, std::uint32_t size) : id_(id), size_(size) {}

  std::uint32_t id_;
  std::uint32_t size_;
};

/// Where a buffer lies, if that is not in host memory.
struct Gpu {
  int device = -1;         ///< As CUDA numbers them, or -1 for the host.
  void* stream = nullptr;  ///< The cudaStream_t on which the caller uses the buffer.

  friend constexpr bool operator==(const Gpu&, const Gpu&) = default;
};

/// A view of `count` contiguous elements. A std::span, std::vector or std::array converts to it.
template <class Void>
struct BasicBuffer {
  Void* data = nullptr;
  std::size_t count = 0;
  DType dtype;
  Gpu gpu{};
  std::span<const std::int64_t> shape{};  ///< Empty for a flat buffer. See with_shape().

  constexpr BasicBuffer() = default;
  constexpr BasicBuffer(Void* first, std::size_t elements, DType type)
      : data(first), count(elements), dtype(type) {}

  template <class T>
  requires std::is_convertible_v<T*, Void*>
  constexpr BasicBuffer(T* first, std::size_t elements)
      : BasicBuffer(first, elements, DType::of<std::remove_const_t<T>>()) {}

  template <std::ranges::contiguous_range Range>
  requires std::is_convertible_v<decltype(std::ranges::data(std::declval<Range&>())), Void*>
  constexpr BasicBuffer(Range&& range)
      : BasicBuffer(std::ranges::data(range), std::ranges::size(range)) {}

  constexpr operator BasicBuffer<const void>() const requires(!std::is_const_v<Void>) {
    return BasicBuffer<const void>(data, count, dtype)
        .on_gpu(gpu.device, gpu.stream)
        .with_shape(shape);
  }

  /// The same view, as an array in row-major order. Ranks then compare their shapes too: two that
  /// both have several dimensions longer than 1 must have the same ones. A call reads `dimensions`
  /// only as it starts.
  constexpr BasicBuffer with_shape(std::span<const std::int64_t> dimensions) const {
    BasicBuffer shaped = *this;
    shaped.shape = dimensions;
    return shaped;
  }

  /// The same view, of a GPU's memory. A call on it takes its place in the stream's order.
  constexpr BasicBuffer on_gpu(int device, void* stream) const {
    BasicBuffer placed = *this;
    placed.gpu = {device, stream};
    return placed;
  }

  constexpr std::size_t bytes() const { return count * dtype.size(); }
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

}  // namespace rankwise
