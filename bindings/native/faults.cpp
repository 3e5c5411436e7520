// The faults that rankwise.testing injects. They need no GIL, so they also reach the calls that
// torch and JAX make on threads of their own.

#include <rankwise/detail/hooks.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <map>
#include <thread>

#include "bind.h"

namespace rankwise::python {
namespace {

/// By the number of the call: the time to wait before it, or nothing to kill the process.
using Faults = std::map<std::uint64_t, std::optional<Seconds>>;

const Faults* planned_faults;
std::atomic<std::uint64_t> calls_so_far{0};

void inject_fault() {
  const auto fault = planned_faults->find(++calls_so_far);
  if (fault == planned_faults->end()) return;
  fault->second ? std::this_thread::sleep_for(*fault->second) : void(kill(getpid(), SIGKILL));
}

}  // namespace

void bind_faults(py::module_& module) {
  module.def("plan_faults", [](Faults faults) {
    planned_faults = new Faults(std::move(faults));
    calls_so_far = 0;
    detail::set_call_hook(inject_fault);
  });
}

}  // namespace rankwise::python
