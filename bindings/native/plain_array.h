#pragma once

#include <utility>

#include "operand.h"

namespace rankwise::python {

/// A plain array is an ndarray, not of a subclass, that is contiguous and holds NumPy's own numbers
/// in native byte order. Returns false for anything else.
template <class Void>
bool read_plain_array(PyObject* value, bool written, BasicBuffer<Void>& buffer) {
  // The GIL guards these. Equal dtypes of this kind are nearly always one object.
  static py::handle ndarray;
  static py::handle last_dtype;
  static DType last_type;
  if (!ndarray) ndarray = py::object(py::module_::import("numpy").attr("ndarray")).release();
  if (value == nullptr || !py::type::handle_of(value).is(ndarray)) return false;

  const auto array = py::reinterpret_borrow<py::array>(value);
  if ((array.flags() & py::array::c_style) == 0 || (written && !array.writeable())) return false;
  if (py::dtype dtype = array.dtype(); !dtype.is(last_dtype)) {
    const std::optional<DType> number = number_type(dtype);
    if (!number || dtype.byteorder() == kForeignOrder) return false;
    std::exchange(last_dtype, dtype.release()).dec_ref();
    last_type = *number;
  }
  buffer.data = const_cast<void*>(array.data());
  buffer.count = array.size();
  buffer.dtype = last_type;
  buffer.shape = {array.shape(), static_cast<std::size_t>(array.ndim())};
  return true;
}

}  // namespace rankwise::python
