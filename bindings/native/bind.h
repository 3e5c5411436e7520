#pragma once

#include "gil.h"

namespace rankwise::python {

void bind_stores(py::module_& module);
void bind_status(py::module_& module);
void bind_groups(py::module_& module);

}  // namespace rankwise::python
