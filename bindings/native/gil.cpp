#include "gil.h"

#include <cxxabi.h>
#include <unistd.h>

#include <chrono>

namespace rankwise::python {

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

void run_signal_handlers() {
  // Handlers run on the main thread only, and no other thread should queue for the GIL.
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;

  // A busy thread may keep the GIL for milliseconds, which a transfer cannot pay at every stall.
  static std::chrono::steady_clock::time_point next;
  const auto now = std::chrono::steady_clock::now();
  if (now < next) return;
  next = now + std::chrono::milliseconds(20);

  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw Interrupt{};
}

}  // namespace rankwise::python
