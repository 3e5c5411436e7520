#pragma once

#include <rankwise/buffer.h>

#include <bit>
#include <memory>
#include <optional>
#include <vector>

#include "gil.h"
#include "strided_copy.h"

namespace rankwise::python {

/// A NumPy array or a GpuMemory as a buffer of a call. It keeps the array alive.
class Operand {
 public:
  Operand() = default;

  /// `array` is one of those, or None for an empty buffer. Throws if the call cannot use it.
  Operand(py::handle array, bool written);

  const Buffer& buffer() const { return buffer_; }

  /// Null unless the array has to pass through a contiguous copy.
  const StridedCopy* copy() const { return copy_.get(); }

 private:
  py::object array_;
  std::vector<std::int64_t> gpu_shape_;
  Buffer buffer_;
  std::unique_ptr<StridedCopy> copy_;
};

/// The `byteorder` of a dtype whose bytes are swapped.
inline constexpr char kForeignOrder = std::endian::native == std::endian::little ? '>' : '<';

/// Returns nothing unless `dtype` is one of NumPy's own types that can be reduced.
std::optional<DType> number_type(const py::dtype& dtype);

/// A dtype that stands for one that NumPy lacks, such as bfloat16. Ranks agree on it by that name.
py::dtype placeholder_dtype(const std::string& name, int size);

/// The name by which ranks agree on a dtype. Throws TypeError if its elements are not plain bytes.
std::string dtype_name(const py::dtype& dtype);

}  // namespace rankwise::python
