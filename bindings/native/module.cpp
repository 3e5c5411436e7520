// rankwise._native: the extension module behind the Python package. It is not public.

#include <rankwise/runtime.h>

#include "bind.h"
#include "dlpack.h"
#include "errors.h"
#include "operand.h"

PYBIND11_MODULE(_native, module) {
  using namespace rankwise::python;  // NOLINT(google-build-using-namespace)
  register_errors();
  rankwise::set_interrupt_check(run_signal_handlers);

  module.def("version", rankwise::version);
  module.def("placeholder_dtype", placeholder_dtype);
  module.def("is_number", [](const py::dtype& dtype) { return number_type(dtype).has_value(); });
  module.def("dtype_name", dtype_name);
  bind_dlpack(module);
  bind_tensors(module);
  bind_stores(module);
  bind_calls(module);
  bind_status(module);
  bind_groups(module);
  bind_fast_path(module);
  bind_host(module);
  bind_meshes(module);
  bind_nodes(module);
  bind_xla(module);
  bind_stacks(module);
  bind_faults(module);
}
