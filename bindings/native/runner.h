#pragma once

// Blocking calls. They bypass pybind11's dispatch, which takes longer than a small collective.

#include <rankwise/group.h>

#include "errors.h"
#include "gil.h"

namespace rankwise::python {

/// A function that makes calls on the Handle `group`. It takes the arguments of a Call.
py::object make_runner(const py::object& group);

/// The group of such a function, or null for anything else.
const Group* group_of(py::handle runner);

/// Returns what `body` does, a new reference; or sets Python's error and returns null.
template <class Body>
PyObject* for_python(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    translate(std::current_exception());
  } catch (const Interrupt&) {
    translate(std::current_exception());
  }
  return nullptr;
}

inline int run_without_gil(const Group& group, const Op& op) {
  const WithoutGil released;
  return group.run(op);
}

}  // namespace rankwise::python
