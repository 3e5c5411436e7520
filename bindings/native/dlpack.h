#pragma once

#include <pybind11/numpy.h>
#include <rankwise/buffer.h>

#include <cstdint>

namespace rankwise::python {

/// The GPU memory in a DLPack capsule, which it keeps alive.
struct GpuMemory {
  GpuMemory(pybind11::capsule exported, std::uintptr_t stream);

  pybind11::capsule capsule;
  pybind11::tuple shape;
  pybind11::dtype dtype;
  Buffer buffer;  ///< Its dtype is not set, and it is valid only if `contiguous`.
  bool writable = true;
  bool contiguous = true;
  bool repeats = false;  ///< Whether an axis does not advance, as in an expanded view.
};

void bind_dlpack(pybind11::module_& module);

}  // namespace rankwise::python
