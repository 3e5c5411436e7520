#pragma once

#include <rankwise/buffer.h>

#include <array>

#include "gil.h"

namespace rankwise::python {

/// A torch tensor as a buffer of a blocking call, read without running any Python. A plain tensor
/// is a Tensor or a Parameter on the CPU that is contiguous, not empty, of a dtype that can be
/// reduced, and whose memory holds its values. It keeps that memory alive.
class PlainTensor {
 public:
  /// Returns false for anything else, which _arrays/views.py then has to judge.
  bool read(PyObject* value);

  const Buffer& buffer() const { return buffer_; }

  /// Bumps the version of the tensor that was read, if any, so that autograd notices the write.
  void mark_written() const;

 private:
  PyObject* tensor_ = nullptr;
  py::object storage_;
  std::array<std::int64_t, 8> shape_;
  Buffer buffer_;
};

}  // namespace rankwise::python
