#pragma once

#include <exception>

namespace rankwise::python {

/// Finds the Python classes of the library's errors, and tells pybind11 about them.
void register_errors();

/// Makes `thrown` the current Python exception. One of a foreign type is thrown again.
void translate(std::exception_ptr thrown);

}  // namespace rankwise::python
