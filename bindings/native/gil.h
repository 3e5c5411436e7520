#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <memory>

namespace rankwise::python {

namespace py = pybind11;

/// Releases the GIL for a scope. A daemon thread that comes back while the interpreter exits would
/// be ended by a forced unwind, which aborts the process in a destructor; it sleeps instead.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

using Unlocked = py::call_guard<WithoutGil>;

template <class Function>
auto without_gil(Function function) {
  const WithoutGil released;
  return function();
}

/// The deleter for objects whose destructor may wait for other processes.
struct DeleteWithoutGil {
  template <class T>
  void operator()(T* object) const {
    if (PyGILState_Check() == 0) return delete object;
    const WithoutGil released;
    delete object;
  }
};

/// Keeps `owner`, which holds Python objects, alive while a library thread may use their memory.
/// That thread cannot release them, so a later release_unused() does. Both need the GIL.
void keep_while(std::shared_ptr<void> owner, std::function<bool()> in_use);
void release_unused();

/// What a signal handler raised during a wait. It is no std::exception, so the library passes it
/// on.
struct Interrupt {
  py::error_already_set error;
};

/// The library's interrupt check: runs Python's signal handlers, and throws Interrupt.
void run_signal_handlers();

}  // namespace rankwise::python
