// Stands in for a method of Group. A blocking call on plain NumPy arrays goes straight to the
// group's runner, since a Python frame costs as much as a small collective. Any other call, a wrong
// one too, goes to the method itself.

#include <pybind11/numpy.h>
#include <rankwise/op.h>
#include <structmember.h>

#include <algorithm>
#include <array>

#include "bind.h"
#include "runner.h"

namespace rankwise::python {
namespace {

enum Role : std::uint8_t { kX, kOut, kOp, kPeer, kTag, kAsync, kRoles };
using Values = std::array<PyObject*, kRoles>;

struct Parameter {
  PyObject* name;  ///< Interned, as the keywords in a program's text are.
  Role role;
};

struct Shortcut {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* method;  ///< It keeps the names and the defaults alive.
  PyObject* kind;
  OpKind op_kind;
  std::array<Parameter, kRoles> parameters;
  Py_ssize_t positional;  ///< How many of them may be given by position.
  Values defaults;
};

// These are never released.
PyTypeObject* ndarray = nullptr;
PyObject* runner_name = nullptr;

/// Returns whether the arguments, those after `self`, fit the parameters.
bool bind(const Shortcut& shortcut, PyObject* const* arguments, Py_ssize_t count,
          PyObject* keywords, Values& values) {
  if (count < 0 || count > shortcut.positional) return false;
  for (Py_ssize_t i = 0; i < count; ++i) values[shortcut.parameters[i].role] = arguments[i];
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    const auto* found =
        std::ranges::find(shortcut.parameters.begin() + count, shortcut.parameters.end(),
                          PyTuple_GET_ITEM(keywords, i), &Parameter::name);
    if (found == shortcut.parameters.end()) return false;
    values[found->role] = arguments[count + i];
  }
  return true;
}

bool is_plain(PyObject* value) { return value != nullptr && Py_IS_TYPE(value, ndarray); }

/// Makes `kX` the call's input and `kOut` its output. Returns whether it needs no plan.
bool arrange(OpKind kind, Values& values) {
  using enum OpKind;
  if (values[kAsync] != Py_False || values[kPeer] == nullptr) return false;
  if (kind == Barrier) return true;
  if (!is_plain(values[kX])) return false;
  if (kind == Send) return true;
  if (kind == Recv) {
    std::swap(values[kX], values[kOut]);
    return true;
  }
  if (values[kOut] != Py_None) return kind != Broadcast && is_plain(values[kOut]);
  values[kOut] = values[kX];
  return kind == Broadcast || kind == AllReduce;
}

PyObject* call(PyObject* self, PyObject* const* arguments, std::size_t flags, PyObject* keywords) {
  const auto& shortcut = *reinterpret_cast<Shortcut*>(self);
  const OpKind kind = shortcut.op_kind;
  Values values = shortcut.defaults;
  if (!bind(shortcut, arguments + 1, PyVectorcall_NARGS(flags) - 1, keywords, values) ||
      !arrange(kind, values)) {
    return PyObject_Vectorcall(shortcut.method, arguments, flags, keywords);
  }
  const auto runner =
      py::reinterpret_steal<py::object>(PyObject_GetAttr(arguments[0], runner_name));
  if (!runner) return nullptr;
  if (!PyCFunction_Check(runner.ptr())) {
    return PyObject_Vectorcall(shortcut.method, arguments, flags, keywords);
  }

  const std::array native{shortcut.kind, values[kX],    values[kOut],
                          values[kOp],   values[kPeer], values[kTag]};
  const std::size_t needed = kind == OpKind::Barrier     ? 1
                             : kind >= OpKind::Send      ? 6
                             : kind == OpKind::Broadcast ? 5
                                                         : 4;
  PyObject* result = run_with(runner.ptr(), std::span(native).first(needed));
  if (result == Py_None) Py_SETREF(result, Py_NewRef(values[kOut]));
  return result;
}

PyObject* bound(PyObject* self, PyObject* group, PyObject* /*type*/) {
  return group == nullptr ? Py_NewRef(self) : PyMethod_New(self, group);
}

/// It is pickled by name, as a function is.
PyObject* reduce(PyObject* self, PyObject* /*unused*/) {
  return PyObject_GetAttrString(self, "__qualname__");
}

py::handle make_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, attributes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {{"__reduce__", reduce, METH_NOARGS, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bound)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec{"rankwise._native.Shortcut", sizeof(Shortcut), 0,
                   Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                       Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw py::error_already_set();
  return type;
}

Role role_of(const std::string& name) {
  constexpr std::array<std::string_view, kRoles> kNames{"x", "out", "op", "src", "tag", "async_op"};
  const auto* found = std::ranges::find(kNames, name == "dst" ? "src" : name);
  if (found == kNames.end()) throw py::value_error("a shortcut has no parameter " + name);
  return static_cast<Role>(found - kNames.begin());
}

/// The shortcut is never released either, since it belongs to a class.
py::object make_shortcut(py::handle type, const py::int_& kind, const py::function& method) {
  PyObject* made = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0);
  if (made == nullptr) throw py::error_already_set();
  auto& shortcut = *reinterpret_cast<Shortcut*>(made);
  shortcut.call = call;
  shortcut.method = method.inc_ref().ptr();
  shortcut.kind = kind.inc_ref().ptr();
  shortcut.op_kind = static_cast<OpKind>(kind.cast<int>());
  shortcut.defaults.fill(Py_None);
  shortcut.defaults[kAsync] = Py_False;

  const py::list parameters(
      py::module_::import("inspect").attr("signature")(method).attr("parameters").attr("values")());
  for (std::size_t i = 1; i < parameters.size(); ++i) {
    const py::object each = parameters[i];
    const py::object name = each.attr("name");
    const py::object value = each.attr("default");
    const Role role = role_of(name.cast<std::string>());
    shortcut.parameters.at(i - 1) = {name.ptr(), role};
    shortcut.defaults[role] = value.is(each.attr("empty")) ? nullptr : value.ptr();
    shortcut.positional += each.attr("kind").is(each.attr("POSITIONAL_OR_KEYWORD"));
  }
  return py::reinterpret_borrow<py::object>(made);
}

}  // namespace

void bind_shortcuts(py::module_& module) {
  py::object array_type = py::module_::import("numpy").attr("ndarray");
  ndarray = reinterpret_cast<PyTypeObject*>(array_type.release().ptr());
  runner_name = PyUnicode_InternFromString("_run");
  module.def("shortcut", [type = make_type()](const py::int_& kind, const py::function& method) {
    return make_shortcut(type, kind, method);
  });
}

}  // namespace rankwise::python
