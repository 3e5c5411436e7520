#pragma once

#include <exception>
#include <string_view>

#include "gil.h"

namespace rankwise::python {

/// Returns a str, escaping any bytes that are not UTF-8, as a host's name may have.
py::object decode_text(std::string_view text);

/// Finds the Python classes of the library's errors, and tells pybind11 about them.
void register_errors();

/// Makes `thrown` the current Python exception. One of a foreign type is thrown again.
void translate(std::exception_ptr thrown);

/// Returns the new reference that `body` returns, or sets Python's error and returns null.
template <class Body>
PyObject* translating_errors(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    translate(std::current_exception());
  } catch (const Interrupt&) {
    translate(std::current_exception());
  }
  return nullptr;
}

}  // namespace rankwise::python
