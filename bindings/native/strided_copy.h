#pragma once

#include <pybind11/numpy.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

namespace rankwise::python {

/// A contiguous copy, in native byte order, of an array that is strided or byte-swapped, or has
/// gaps between its fields. Only making it needs the GIL.
class StridedCopy {
 public:
  /// A range of bytes within an element.
  struct Field {
    std::size_t offset;
    std::size_t size;
  };

  /// Each run of `swap` bytes is reversed on the way; 1 for none. With `fields`, an element's other
  /// bytes are zeros in the copy, and are left alone in the array. The array must not be empty.
  StridedCopy(const pybind11::array& array, std::size_t swap,
              std::optional<std::vector<Field>> fields);

  std::byte* data() const { return copy_.get(); }

  /// Whether two of the array's elements may be the same memory.
  bool may_overlap() const;

  void pack() const;
  void unpack() const;

 private:
  struct Axis {
    std::ptrdiff_t length;
    std::ptrdiff_t stride;
  };

  template <bool Packs>
  std::byte* walk(std::size_t axis, std::byte* strided, std::byte* packed) const;
  void swap_bytes() const;

  std::byte* first_;
  std::size_t bytes_;
  std::size_t swap_;
  std::optional<std::vector<Field>> fields_;
  std::size_t run_;         ///< How many bytes at a time are contiguous in the array.
  std::vector<Axis> axes_;  ///< Over the runs, outermost first. There is at least one.
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace rankwise::python
