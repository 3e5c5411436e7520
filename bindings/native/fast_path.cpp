// The callable objects behind rankwise's functions and the most used methods of Group. A Python
// frame costs as much as a small collective, so a blocking call on plain NumPy arrays or torch
// tensors runs none. Any other call, a wrong one too, goes on to the method's Python body.

#include <Python.h>
#include <structmember.h>

#include <algorithm>
#include <array>

#include "bind.h"
#include "errors.h"
#include "groups.h"
#include "plain_call.h"
#include "program_order.h"

namespace rankwise::python {
namespace {

constexpr std::array<const char*, kRoles> kRoleNames{"self", "x",   "out", "op",
                                                     "src",  "dst", "tag", "async_op"};

/// It belongs to a class or a module, and is never released.
struct FastCallable {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* fallback;     ///< A method's Python body, or a function's check of its `group`.
  PyObject* method_name;  ///< For a function, the method of Group that it calls.
  PyObject* method;       ///< That method, in the version of a class that `class_version` names.
  unsigned class_version;
  // The rest describes a method.
  OpKind kind;
  std::array<PyObject*, kRoles> names;  ///< Of its parameters. Interned, as keywords usually are.
  std::array<Role, kRoles> roles;
  Py_ssize_t positional;  ///< How many parameters may be given by position.
};

/// Returns whether the arguments fit the method's parameters.
bool bind(const FastCallable& method, PyObject* const* given, Py_ssize_t count, PyObject* keywords,
          Arguments& arguments) {
  if (count == 0 || count > method.positional) return false;
  for (Py_ssize_t i = 0; i < count; ++i) arguments[method.roles[i]] = given[i];
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    const auto* found =
        std::find(method.names.begin() + count, method.names.end(), PyTuple_GET_ITEM(keywords, i));
    if (found == method.names.end()) return false;
    arguments[method.roles[found - method.names.begin()]] = given[count + i];
  }
  return true;
}

/// A method that has no fast path.
PyObject* call_body(PyObject* self, PyObject* const* given, std::size_t flags, PyObject* keywords) {
  return PyObject_Vectorcall(reinterpret_cast<FastCallable*>(self)->fallback, given, flags,
                             keywords);
}

template <PyObject* (*RunIfPlain)(OpKind, Arguments&)>
PyObject* call_method(PyObject* self, PyObject* const* given, std::size_t flags,
                      PyObject* keywords) {
  return translating_errors([&] {
    const auto& method = *reinterpret_cast<FastCallable*>(self);
    Arguments arguments{};
    const bool fits = bind(method, given, PyVectorcall_NARGS(flags), keywords, arguments);
    PyObject* const result = fits ? RunIfPlain(method.kind, arguments) : nullptr;
    return result != nullptr ? result : call_body(self, given, flags, keywords);
  });
}

/// Group.grow without arguments, which a loop may call at every step.
PyObject* call_grow(PyObject* self, PyObject* const* given, std::size_t flags, PyObject* keywords) {
  return translating_errors([&] {
    const bool is_plain = PyVectorcall_NARGS(flags) == 1 && keywords == nullptr;
    const GroupBase* base = is_plain ? as_group(given[0]) : nullptr;
    if (base == nullptr || base->group == nullptr) return call_body(self, given, flags, keywords);
    await_earlier_calls();
    const auto handle = py::reinterpret_borrow<py::object>(base->handle);
    const Group& group = *base->group;
    Group grown = without_gil([&] { return group.grow(); });
    if (grown == group) return Py_NewRef(given[0]);
    return py::handle(given[0]).attr("_child")(std::move(grown)).release().ptr();
  });
}

/// try_collective(group, kind, x, out, op, src) makes a plain call, or else returns False.
PyObject* try_collective(PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) {
  return translating_errors([&] {
    if (count != 6 || !PyLong_CheckExact(given[1])) throw py::type_error("bad arguments");
    const long kind = PyLong_AsLong(given[1]);
    Arguments arguments{given[0], given[2], given[3], given[4], given[5]};
    const auto result =
        py::reinterpret_steal<py::object>(run_if_plain(static_cast<OpKind>(kind), arguments));
    return PyBool_FromLong(result ? 1 : 0);
  });
}

/// Returns the native method that a lookup by name would find, or null if that has to be done.
/// Python gives a class another version whenever it or one of its bases changes.
PyObject* cached_method(FastCallable& function, py::handle group) {
  PyTypeObject* const type = Py_TYPE(group.ptr());
  const GroupBase* const base = as_group(group.ptr());
  if (base == nullptr || base->is_patched) return nullptr;
  if (type->tp_version_tag == 0 || type->tp_version_tag != function.class_version) {
    const py::object found = py::type::handle_of(group).attr(function.method_name);
    const bool is_native = Py_IS_TYPE(found.ptr(), Py_TYPE(&function.head));
    function.method = is_native ? found.ptr() : nullptr;
    function.class_version = type->tp_version_tag;
  }
  return function.method;
}

/// Takes out the keyword `group`, and calls that group's method with the other arguments. A
/// subclass or a patch can replace the method.
PyObject* call_function(PyObject* self, PyObject* const* given, std::size_t flags,
                        PyObject* keywords) {
  return translating_errors([&] {
    auto& function = *reinterpret_cast<FastCallable*>(self);
    const Py_ssize_t positional = PyVectorcall_NARGS(flags);
    const Py_ssize_t named = keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0;
    const std::span names(named > 0 ? &PyTuple_GET_ITEM(keywords, 0) : nullptr, named);
    const auto is_group = [](PyObject* name) {
      return PyUnicode_CompareWithASCIIString(name, "group") == 0;
    };
    const Py_ssize_t at = std::ranges::find_if(names, is_group) - names.begin();

    std::array<PyObject*, kRoles> few;
    std::vector<PyObject*> many(positional + named < kRoles ? 0 : 1 + positional + named);
    PyObject** passed = many.empty() ? few.data() : many.data();
    for (Py_ssize_t i = 0, next = 1; i < positional + named; ++i) {
      if (i != positional + at) passed[next++] = given[i];
    }

    py::object group;
    py::object other_names;
    if (at == named) {
      group = current_default_group();
      other_names = py::reinterpret_borrow<py::object>(keywords);
    } else {
      group = py::reinterpret_borrow<py::object>(given[positional + at]);
      if (as_group(group.ptr()) == nullptr) group = py::handle(function.fallback)(group);
      if (named > 1) other_names = py::tuple(named - 1);
      for (Py_ssize_t i = 0; i < named - 1; ++i) {
        PyTuple_SET_ITEM(other_names.ptr(), i, Py_NewRef(names[i < at ? i : i + 1]));
      }
    }
    passed[0] = group.ptr();
    if (PyObject* const method = cached_method(function, group)) {
      return PyObject_Vectorcall(method, passed, 1 + positional, other_names.ptr());
    }
    return PyObject_VectorcallMethod(function.method_name, passed, 1 + positional,
                                     other_names.ptr());
  });
}

PyObject* bind_to_instance(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

PyObject* pickle_by_name(PyObject* self, PyObject* /*unused*/) {
  return PyObject_GetAttrString(self, "__qualname__");
}

PyTypeObject* make_callable_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(FastCallable, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(FastCallable, attributes), READONLY, nullptr},
      {"_fallback", T_OBJECT_EX, offsetof(FastCallable, fallback), 0, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {{"__reduce__", pickle_by_name, METH_NOARGS, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_instance)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec{"rankwise._native.FastCallable", sizeof(FastCallable), 0,
                   Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                       Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw py::error_already_set();
  return reinterpret_cast<PyTypeObject*>(type);
}

PyTypeObject* callable_type() {
  static PyTypeObject* const type = make_callable_type();
  return type;
}

/// Gives a special method of the type a body in Python, for torch.compile to trace. The interpreter
/// goes on calling the type's slots, which assigning the attribute would replace.
void show_to_tracers(const char* name, py::handle body) {
  if (PyDict_SetItemString(callable_type()->tp_dict, name, body.ptr()) != 0) {
    throw py::error_already_set();
  }
  PyType_Modified(callable_type());
}

FastCallable& make_callable(vectorcallfunc call, py::handle fallback) {
  auto* made = reinterpret_cast<FastCallable*>(PyType_GenericAlloc(callable_type(), 0));
  if (made == nullptr) throw py::error_already_set();
  made->call = call;
  made->fallback = fallback.inc_ref().ptr();
  return *made;
}

/// Without a kind, the method is sendrecv.
py::handle make_method(std::optional<int> kind, py::handle body,
                       const std::vector<std::string>& parameters, int positional) {
  FastCallable& method =
      make_callable(kind ? call_method<run_if_plain> : call_method<sendrecv_if_plain>, body);
  method.kind = static_cast<OpKind>(kind.value_or(0));
  method.positional = positional;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto* role = std::find(kRoleNames.begin(), kRoleNames.end(), parameters[i]);
    if (role == kRoleNames.end()) throw py::value_error("unknown parameter " + parameters[i]);
    method.names.at(i) = PyUnicode_InternFromString(*role);
    method.roles.at(i) = static_cast<Role>(role - kRoleNames.begin());
  }
  return &method.head;
}

py::handle make_function(const char* method_name, py::handle check_group) {
  FastCallable& function = make_callable(call_function, check_group);
  function.method_name = PyUnicode_InternFromString(method_name);
  return &function.head;
}

}  // namespace

void bind_fast_path(py::module_& module) {
  module.def("fast_method", make_method);
  module.def("fast_grow",
             [](py::handle body) { return py::handle(&make_callable(call_grow, body).head); });
  module.def("plain_method",
             [](py::handle body) { return py::handle(&make_callable(call_body, body).head); });
  module.def("group_function", make_function);
  module.def("show_to_tracers", show_to_tracers);
  // pybind11's own dispatch would cost as much as the call.
  static PyMethodDef functions[] = {
      {"try_collective",
       reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(try_collective)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
}

}  // namespace rankwise::python
