#pragma once

#include <rankwise/group.h>

#include <optional>

#include "gil.h"

namespace rankwise::python {

/// Seconds, or None.
using Timeout = std::optional<double>;

void bind_stores(py::module_& module);
void bind_status(py::module_& module);
void bind_groups(py::module_& module);
void bind_fast_path(py::module_& module);
void bind_meshes(py::module_& module);
void bind_nodes(py::module_& module);

/// A Handle, or None.
py::object to_python(std::optional<Group> group);

}  // namespace rankwise::python
