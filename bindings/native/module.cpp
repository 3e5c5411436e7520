// rankwise._native: the private half of the Python package.

#include <rankwise/runtime.h>

#include "bind.h"
#include "dlpack.h"
#include "errors.h"
#include "pending_call.h"

PYBIND11_MODULE(_native, module) {
  using namespace rankwise::python;  // NOLINT(google-build-using-namespace)
  register_errors();
  rankwise::set_interrupt_check(run_signal_handlers);

  module.def("version", rankwise::version);
  module.def("placeholder_dtype", placeholder_dtype);
  module.def("is_number", is_number);
  module.def("dtype_name", dtype_name);
  bind_dlpack(module);
  bind_stores(module);
  bind_pending(module);
  bind_status(module);
  bind_groups(module);
  bind_fast_path(module);
  bind_meshes(module);
  bind_nodes(module);
}
