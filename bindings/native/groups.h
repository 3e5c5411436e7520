#pragma once

#include <rankwise/group.h>

#include "gil.h"

namespace rankwise::python {

/// An instance of _native.GroupBase, from which rankwise.Group derives. It lets the fast path reach
/// the C++ group without looking up an attribute.
struct GroupBase {
  PyObject head;
  PyObject* handle;    ///< The _native.Handle, which owns `group`.
  const Group* group;  ///< Null until the handle has been set.
  bool is_patched;     ///< Whether a public attribute has been set, which may hide a method.
};

/// Returns null if `object` is not a rankwise.Group.
GroupBase* as_group(PyObject* object);

/// Returns the rankwise.Group that a call without `group=` uses: in a Session's task the worker's,
/// and otherwise the default group of the C++ library. Throws Error if there is none.
py::object current_default_group();

}  // namespace rankwise::python
