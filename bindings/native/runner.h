#pragma once

// Blocking calls. They bypass pybind11's dispatch, which takes longer than a small collective.

#include <span>

#include "gil.h"

namespace rankwise::python {

/// A function that makes calls on the Handle `group`. It takes the arguments of a Call.
py::object make_runner(const py::object& group);

/// Calls such a function. Returns a new reference, or null with Python's error set.
PyObject* run_with(PyObject* runner, std::span<PyObject* const> arguments);

}  // namespace rankwise::python
