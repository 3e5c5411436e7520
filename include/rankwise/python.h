#pragma once

// For extension modules: passes groups between Python and C++. The caller holds the GIL, and after
// a failure a Python exception is set. The default group needs none of this, since both languages
// have the same one.

#include <Python.h>

#include <optional>

#include "rankwise/group.h"

namespace rankwise::python {

/// The name of a capsule that points to a Group.
inline constexpr const char* kGroupCapsule = "rankwise.Group";

/// Calls a function of the module rankwise._native. Returns a new reference, or null.
inline PyObject* call_native(const char* function, PyObject* argument) {
  PyObject* const module = PyImport_ImportModule("rankwise._native");
  if (module == nullptr) return nullptr;
  PyObject* const result = PyObject_CallMethod(module, function, "(O)", argument);
  Py_DECREF(module);
  return result;
}

/// Returns the group behind a rankwise.Group, or nothing after a failure.
inline std::optional<Group> to_cpp(PyObject* group) {
  PyObject* const capsule = call_native("capsule_of", group);
  if (capsule == nullptr) return std::nullopt;
  Group found = *static_cast<const Group*>(PyCapsule_GetPointer(capsule, kGroupCapsule));
  Py_DECREF(capsule);
  return found;
}

/// Returns a new reference to a rankwise.Group for that group, or null.
inline PyObject* to_python(Group group) {
  PyObject* const capsule = PyCapsule_New(&group, kGroupCapsule, nullptr);
  if (capsule == nullptr) return nullptr;
  PyObject* const wrapper = call_native("group_in", capsule);
  Py_DECREF(capsule);
  return wrapper;
}

}  // namespace rankwise::python
