#pragma once

#include <exception>
#include <string_view>

#include "gil.h"

namespace rankwise::python {

/// A str of text that may hold any bytes, as a message or a host's name may.
py::object decode_text(std::string_view text);

/// Finds the Python classes of the library's errors, and tells pybind11 about them.
void register_errors();

/// Makes `thrown` the current Python exception. One of a foreign type is thrown again.
void translate(std::exception_ptr thrown);

}  // namespace rankwise::python
