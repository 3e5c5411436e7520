#pragma once

// The DLPack 1.x ABI. Distributions still ship 0.6, which has no versioned tensor.

#include <cstddef>
#include <cstdint>

namespace rankwise::python::dlpack {

struct Tensor {
  std::byte* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  ///< In elements. Null for row-major order.
  std::uint64_t byte_offset;

  /// Whether every element is within the `size` bytes at `address`. No stride may be negative.
  bool lies_in(std::uintptr_t address, std::size_t size) const {
    std::int64_t count = 1;
    std::int64_t last = 0;
    for (int axis = ndim - 1; axis >= 0; --axis) {
      last += (shape[axis] - 1) * (strides != nullptr ? strides[axis] : count);
      count *= shape[axis];
    }
    if (count == 0) return true;
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(data) + byte_offset;
    const std::uintptr_t end = first + (last + 1) * (bits * lanes / 8);
    return address != 0 && first >= address && end <= address + size;
  }
};

struct LegacyTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(LegacyTensor*);
};

struct VersionedTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// The table behind a class's `__dlpack_c_exchange_api__`, up to the one function that is used.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeApi* earlier;
  void (*allocate)();
  void (*export_owned)();
  void (*import_owned)();
  /// Fills in a Tensor that borrows from the Python object. Returns 0, or sets Python's error.
  int (*describe)(void* object, Tensor* tensor);
};

inline constexpr std::uint64_t kReadOnly = 1;
inline constexpr std::uint64_t kCopied = 2;
inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;
inline constexpr std::int32_t kPinnedForCuda = 3;
inline constexpr std::int32_t kManagedByCuda = 13;

enum Code : std::uint8_t { Int, UInt, Float, Handle, BFloat, Complex, Bool, FirstFloat8 };

}  // namespace rankwise::python::dlpack
