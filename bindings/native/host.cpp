// What the launcher asks about the host's CPUs.
#include <rankwise/detail/topology.h>

#include "bind.h"

namespace rankwise::python {

void bind_host(py::module_& module) {
  module.def("domains_of", [](int cpu, const std::string& root) {
    return detail::locality_of({cpu}, root).domains;
  });
  module.def("cpu_quota", [](const std::string& root) {
    const auto quota = detail::cpu_quota(root);
    return quota ? std::optional(quota->cpus) : std::nullopt;
  });
}

}  // namespace rankwise::python
