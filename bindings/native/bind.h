#pragma once

#include <pybind11/stl.h>
#include <rankwise/runtime.h>

#include "gil.h"

/// Every timeout crosses between the languages as a number of seconds.
template <>
struct pybind11::detail::type_caster<rankwise::Seconds> {
  PYBIND11_TYPE_CASTER(rankwise::Seconds, const_name("float"));

  bool load(handle source, bool /*convert*/) {
    make_caster<double> number;
    if (!number.load(source, true)) return false;
    value = rankwise::Seconds(static_cast<double>(number));
    return true;
  }

  static handle cast(rankwise::Seconds seconds, return_value_policy /*policy*/, handle /*parent*/) {
    return PyFloat_FromDouble(seconds.count());
  }
};

namespace rankwise::python {

using Timeout = std::optional<Seconds>;

void bind_calls(py::module_& module);
void bind_fast_path(py::module_& module);
void bind_faults(py::module_& module);
void bind_groups(py::module_& module);
void bind_host(py::module_& module);
void bind_meshes(py::module_& module);
void bind_nodes(py::module_& module);
void bind_stacks(py::module_& module);
void bind_status(py::module_& module);
void bind_stores(py::module_& module);
void bind_tensors(py::module_& module);
void bind_xla(py::module_& module);

}  // namespace rankwise::python
