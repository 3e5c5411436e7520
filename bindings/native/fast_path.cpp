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

struct FastPath {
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
bool bind(const FastPath& fast_path, PyObject* const* arguments, Py_ssize_t count,
          PyObject* keywords, Values& values) {
  if (count > fast_path.positional) return false;
  for (Py_ssize_t i = 0; i < count; ++i) values[fast_path.parameters[i].role] = arguments[i];
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    const auto* found =
        std::ranges::find(fast_path.parameters.begin() + count, fast_path.parameters.end(),
                          PyTuple_GET_ITEM(keywords, i), &Parameter::name);
    if (found == fast_path.parameters.end()) return false;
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
bool describe(const FastPath& fast_path, Values& values, Op& op) {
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
  return values[kOp] == fast_path.defaults[kOp] || read_operator(values[kOp], op.reduce_op);
}

py::object attribute(PyObject* owner, PyObject* name) {
  auto value = py::reinterpret_steal<py::object>(PyObject_GetAttr(owner, name));
  if (!value) throw py::error_already_set();
  return value;
}

/// The Group of a function's call, where `chosen` would do no more than look it up. Else null, as
/// where a subclass or a patch may have replaced the method.
PyObject* choose(const FastPath& fast_path, PyObject* given) {
  PyObject* world = fast_path.world;
  PyObject* group = given;
  if (given == fast_path.defaults[kGroup]) {
    if (!attribute(PyDict_GetItem(world, names.here), names.worker).is_none()) return nullptr;
    group = PyDict_GetItem(world, names.default_group);
  }
  const py::handle group_class = PyDict_GetItem(world, names.group_class);
  if (!py::type::handle_of(group).is(group_class)) return nullptr;
  const py::object found = attribute(group, fast_path.method_name);
  const bool usual = PyMethod_Check(found.ptr()) && PyMethod_GET_SELF(found.ptr()) == group &&
                     PyMethod_GET_FUNCTION(found.ptr()) == fast_path.method;
  return usual ? group : nullptr;
}

PyObject* call(PyObject* self, PyObject* const* arguments, std::size_t flags, PyObject* keywords) {
  return for_python([&] {
    const auto& fast_path = *reinterpret_cast<FastPath*>(self);
    const auto in_python = [&] {
      return PyObject_Vectorcall(fast_path.function, arguments, flags, keywords);
    };
    Values values = fast_path.defaults;
    if (!bind(fast_path, arguments, PyVectorcall_NARGS(flags), keywords, values))
      return in_python();
    PyObject* owner = fast_path.world ? choose(fast_path, values[kGroup]) : values[kGroup];
    Op op;  // With braces, GCC would first clear it with a slow string instruction.
    op.kind = fast_path.kind;
    if (owner == nullptr || !describe(fast_path, values, op)) return in_python();

    const py::object runner = attribute(owner, names.run);  // It keeps the group alive.
    const Group* group = group_of(runner);
    if (group == nullptr || (fast_path.world && group->closed())) return in_python();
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
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(FastPath, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(FastPath, attributes), READONLY, nullptr},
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
  PyType_Spec spec{"rankwise._native.FastPath", sizeof(FastPath), 0,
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
  if (found == kNames.end()) throw py::value_error("a fast_path has no parameter " + name);
  return static_cast<Role>(found - kNames.begin());
}

/// The fast_path is never released either, since it belongs to a class or a module.
py::object make_shortcut(py::handle type, int kind, const py::function& function,
                         const std::optional<py::dict>& world) {
  PyObject* made = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0);
  if (made == nullptr) throw py::error_already_set();
  auto& fast_path = *reinterpret_cast<FastPath*>(made);
  fast_path.call = call;
  fast_path.function = function.inc_ref().ptr();
  if (world) {
    fast_path.world = world->inc_ref().ptr();
    fast_path.method_name = py::getattr(function, "__name__").release().ptr();
    const py::object group_class = (*world)[py::handle(names.group_class)];
    fast_path.method = attribute(group_class.ptr(), fast_path.method_name).release().ptr();
  }
  fast_path.kind = static_cast<OpKind>(kind);
  fast_path.defaults.fill(Py_None);
  fast_path.defaults[kAsync] = Py_False;

  const py::list parameters(py::module_::import("inspect")
                                .attr("signature")(function)
                                .attr("parameters")
                                .attr("values")());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const py::object each = parameters[i];
    const py::object name = each.attr("name");
    const py::object value = each.attr("default");
    const Role role = role_of(name.cast<std::string>());
    fast_path.parameters.at(i) = {name.ptr(), role};
    fast_path.defaults[role] = value.is(each.attr("empty")) ? nullptr : value.ptr();
    fast_path.positional += each.attr("kind").is(each.attr("POSITIONAL_OR_KEYWORD"));
  }
  return py::reinterpret_borrow<py::object>(made);
}

}  // namespace

void bind_fast_path(py::module_& module) {
  const auto intern = PyUnicode_InternFromString;
  names = {intern("_run"), intern("here"), intern("worker"), intern("_default"), intern("Group")};
  module.def("fast_path", [type = make_type()](int kind, const py::function& function,
                                               const std::optional<py::dict>& world) {
    return make_shortcut(type, kind, function, world);
  });
}

}  // namespace rankwise::python
