#pragma once

#include <pybind11/numpy.h>

namespace rankwise::python {

/// A NumPy view of the host memory in a DLPack capsule. Unlike numpy.from_dlpack it takes bfloat16
/// and the 8-bit floats, as stand-in dtypes.
pybind11::array view_dlpack(const pybind11::capsule& capsule);

}  // namespace rankwise::python
