#pragma once

#include "gil.h"

namespace rankwise::python {

/// JAX returns from a jitted function before the calls in it have been made. So once it is in use,
/// this is a function that waits for those. The GIL guards it, and it is never released.
inline py::handle earlier_calls_waiter;

/// Keeps the program's order between such calls and the next one. It needs the GIL.
inline void await_earlier_calls() {
  if (earlier_calls_waiter) [[unlikely]]
    earlier_calls_waiter();
}

struct AwaitEarlierCalls {
  AwaitEarlierCalls() { await_earlier_calls(); }
};

/// The guard of a binding that takes a place in a group's order, and may wait.
using InOrder = py::call_guard<AwaitEarlierCalls, WithoutGil>;

}  // namespace rankwise::python
