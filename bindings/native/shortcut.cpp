// Stands in for a method of Group, or for the function of the same name. A blocking call on plain
// NumPy arrays goes straight to the library, since a Python frame costs as much as a small
// collective. Any other call, a wrong one too, goes to the Python code.

#include <pybind11/stl.h>
#include <structmember.h>

#include <algorithm>
#include <array>
#include <climits>

#include "bind.h"
#include "operand.h"
#include "runner.h"

namespace rankwise::python {
namespace {

enum Role : std::uint8_t { kGroup, kX, kOut, kOp, kPeer, kTag, kAsync, kRoles };
using Values = std::array<PyObject*, kRoles>;

struct Parameter {
  PyObject* name;  ///< Interned, as the keywords in a program's text are.
  Role role;
};

struct Shortcut {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* function;  ///< It keeps the names and the defaults alive.
  /// For a function of the module: the globals of rankwise._world, and the method that it calls.
  PyObject* world;
  PyObject* method;
  PyObject* method_name;
  OpKind kind;
  std::array<Parameter, kRoles> parameters;
  Py_ssize_t positional;  ///< How many of them may be given by position.
  Values defaults;
};

// These are never released.
struct {
  PyObject *run, *here, *worker, *default_group, *group_class;
} names;

/// Returns whether the arguments fit the parameters.
bool bind(const Shortcut& shortcut, PyObject* const* arguments, Py_ssize_t count,
          PyObject* keywords, Values& values) {
  if (count > shortcut.positional) return false;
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

/// Leaves `number` alone if the value is None and `optional`.
template <class Integer>
bool read_natural(PyObject* value, bool optional, Integer& number) {
  if (value == Py_None) return optional;
  if (value == nullptr || !PyLong_CheckExact(value)) return false;
  int overflow = 0;
  const long wide = PyLong_AsLongAndOverflow(value, &overflow);
  number = static_cast<Integer>(wide);
  return wide >= 0 && wide <= INT_MAX;
}

bool read_operator(PyObject* value, ReduceOp& op) {
  if (!PyUnicode_CheckExact(value) || !PyUnicode_IS_COMPACT_ASCII(value)) return false;
  try {
    op = parse_reduce_op({static_cast<const char*>(PyUnicode_DATA(value)),
                          static_cast<std::size_t>(PyUnicode_GET_LENGTH(value))});
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

/// Returns whether the call is a plain one. Then `kOut` is what it returns, unless it is a receive.
bool describe(const Shortcut& shortcut, Values& values, Op& op) {
  using enum OpKind;
  if (values[kAsync] != Py_False) return false;
  if (op.kind == Barrier) return true;
  if (op.kind == Recv) op.peer = kAnySource;
  if (op.kind == Send || op.kind == Recv) {
    if (!read_natural(values[kTag], false, op.tag)) return false;
  }
  if (op.kind == Send || op.kind == Recv || op.kind == Broadcast) {
    if (!read_natural(values[kPeer], op.kind == Recv, op.peer)) return false;
  }
  if (op.kind == Recv) return view_plain(values[kX], true, op.output);

  const bool in_place = values[kOut] == Py_None && op.kind != Send;
  if (in_place ? op.kind != Broadcast && op.kind != AllReduce : op.kind == Broadcast) return false;
  Buffer& input = op.output;
  if (!view_plain(values[kX], in_place, input)) return false;
  op.input.data = input.data;
  op.input.count = input.count;
  op.input.dtype = input.dtype;
  op.input.shape = input.shape;
  if (op.kind == Send) {
    op.output = {};
  } else if (in_place) {
    values[kOut] = values[kX];
  } else if (!view_plain(values[kOut], true, op.output)) {
    return false;
  }
  return values[kOp] == shortcut.defaults[kOp] || read_operator(values[kOp], op.reduce_op);
}

py::object attribute(PyObject* owner, PyObject* name) {
  auto value = py::reinterpret_steal<py::object>(PyObject_GetAttr(owner, name));
  if (!value) throw py::error_already_set();
  return value;
}

/// The Group of a function's call, where `chosen` would do no more than look it up. Else null, as
/// where a subclass or a patch may have replaced the method.
PyObject* choose(const Shortcut& shortcut, PyObject* given) {
  PyObject* world = shortcut.world;
  PyObject* group = given;
  if (given == shortcut.defaults[kGroup]) {
    if (!attribute(PyDict_GetItem(world, names.here), names.worker).is_none()) return nullptr;
    group = PyDict_GetItem(world, names.default_group);
  }
  const py::handle group_class = PyDict_GetItem(world, names.group_class);
  if (!py::type::handle_of(group).is(group_class)) return nullptr;
  const py::object found = attribute(group, shortcut.method_name);
  const bool usual = PyMethod_Check(found.ptr()) && PyMethod_GET_SELF(found.ptr()) == group &&
                     PyMethod_GET_FUNCTION(found.ptr()) == shortcut.method;
  return usual ? group : nullptr;
}

PyObject* call(PyObject* self, PyObject* const* arguments, std::size_t flags, PyObject* keywords) {
  return for_python([&] {
    const auto& shortcut = *reinterpret_cast<Shortcut*>(self);
    const auto in_python = [&] {
      return PyObject_Vectorcall(shortcut.function, arguments, flags, keywords);
    };
    Values values = shortcut.defaults;
    if (!bind(shortcut, arguments, PyVectorcall_NARGS(flags), keywords, values)) return in_python();
    PyObject* owner = shortcut.world ? choose(shortcut, values[kGroup]) : values[kGroup];
    Op op;  // With braces, GCC would first clear it with a slow string instruction.
    op.kind = shortcut.kind;
    if (owner == nullptr || !describe(shortcut, values, op)) return in_python();

    const py::object runner = attribute(owner, names.run);  // It keeps the group alive.
    const Group* group = group_of(runner);
    if (group == nullptr || (shortcut.world && group->closed())) return in_python();
    const int sender = run_without_gil(*group, op);
    return op.kind == OpKind::Recv ? PyLong_FromLong(sender) : Py_NewRef(values[kOut]);
  });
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
  constexpr std::array<std::string_view, kRoles> kNames{"group", "x",   "out",     "op",
                                                        "src",   "tag", "async_op"};
  const auto* found = std::ranges::find(kNames, name == "dst"    ? "src"
                                                : name == "self" ? "group"
                                                                 : name);
  if (found == kNames.end()) throw py::value_error("a shortcut has no parameter " + name);
  return static_cast<Role>(found - kNames.begin());
}

/// The shortcut is never released either, since it belongs to a class or a module.
py::object make_shortcut(py::handle type, int kind, const py::function& function,
                         const std::optional<py::dict>& world) {
  PyObject* made = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0);
  if (made == nullptr) throw py::error_already_set();
  auto& shortcut = *reinterpret_cast<Shortcut*>(made);
  shortcut.call = call;
  shortcut.function = function.inc_ref().ptr();
  if (world) {
    shortcut.world = world->inc_ref().ptr();
    shortcut.method_name = py::getattr(function, "__name__").release().ptr();
    const py::object group_class = (*world)[py::handle(names.group_class)];
    shortcut.method = attribute(group_class.ptr(), shortcut.method_name).release().ptr();
  }
  shortcut.kind = static_cast<OpKind>(kind);
  shortcut.defaults.fill(Py_None);
  shortcut.defaults[kAsync] = Py_False;

  const py::list parameters(py::module_::import("inspect")
                                .attr("signature")(function)
                                .attr("parameters")
                                .attr("values")());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const py::object each = parameters[i];
    const py::object name = each.attr("name");
    const py::object value = each.attr("default");
    const Role role = role_of(name.cast<std::string>());
    shortcut.parameters.at(i) = {name.ptr(), role};
    shortcut.defaults[role] = value.is(each.attr("empty")) ? nullptr : value.ptr();
    shortcut.positional += each.attr("kind").is(each.attr("POSITIONAL_OR_KEYWORD"));
  }
  return py::reinterpret_borrow<py::object>(made);
}

}  // namespace

void bind_shortcuts(py::module_& module) {
  const auto intern = PyUnicode_InternFromString;
  names = {intern("_run"), intern("here"), intern("worker"), intern("_default"), intern("Group")};
  module.def("shortcut", [type = make_type()](int kind, const py::function& function,
                                              const std::optional<py::dict>& world) {
    return make_shortcut(type, kind, function, world);
  });
}

}  // namespace rankwise::python
