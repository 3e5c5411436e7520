// rankwise._native: the private half of the Python package.

#include <rankwise/runtime.h>

#include "bind.h"
#include "dlpack.h"
#include "errors.h"
#include "pending.h"

PYBIND11_MODULE(_native, module) {
  using namespace rankwise::python;  // NOLINT(google-build-using-namespace)
  register_errors();
  rankwise::set_interrupt_check(run_signal_handlers);

  module.def("version", rankwise::version);
  module.def("stand_in", stand_in);
  module.def("is_number", is_number);
  module.def("name_of", name_of);
  bind_dlpack(module);
  bind_stores(module);
  bind_pending(module);
  bind_status(module);
  bind_groups(module);
  bind_shortcuts(module);
  bind_meshes(module);
  bind_nodes(module);
}
