#include "groups.h"

#include <pybind11/numpy.h>
#include <rankwise/detail/independent_group.h>
#include <rankwise/detail/secret.h>
#include <rankwise/python.h>
#include <rankwise/world.h>

#include "bind.h"
#include "call.h"
#include "errors.h"
#include "program_order.h"

namespace rankwise::python {
namespace {

// The GIL guards these references. They are raw, because none may be released after the interpreter
// has ended.
PyTypeObject* group_base_type;
PyObject* wrap_handle;       ///< A function that makes a rankwise.Group of a Handle.
PyObject* default_wrapper;   ///< Caches that function's result for the library's default group.
PyObject* default_listener;  ///< A function to call when there is another default group.
PyObject* process_worker;    ///< The Session's worker, if the whole process is one.
thread_local PyObject* thread_worker;

void assign(PyObject*& slot, py::handle value) {
  Py_XDECREF(std::exchange(slot, value.is_none() ? nullptr : value.inc_ref().ptr()));
}

void announce_default_group() {
  if (default_listener != nullptr) py::handle{default_listener}();
}

py::handle current_worker() {
  if (thread_worker != nullptr) return thread_worker;
  return process_worker != nullptr ? process_worker : Py_None;
}

PyObject* get_handle(PyObject* self, void* /*closure*/) {
  if (PyObject* handle = as_group(self)->handle) return Py_NewRef(handle);
  return PyErr_Format(PyExc_AttributeError, "the Group has not been initialised");
}

int set_handle(PyObject* self, PyObject* handle, void* /*closure*/) {
  if (handle == nullptr || !py::isinstance<Group>(handle)) {
    PyErr_BadArgument();
    return -1;
  }
  as_group(self)->group = py::handle(handle).cast<const Group*>();
  assign(as_group(self)->handle, handle);
  return 0;
}

int set_attribute(PyObject* self, PyObject* name, PyObject* value) {
  as_group(self)->is_patched |= PyUnicode_GetLength(name) > 0 && PyUnicode_ReadChar(name, 0) != '_';
  return PyObject_GenericSetAttr(self, name, value);
}

void deallocate_group(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  assign(as_group(self)->handle, Py_None);
  type->tp_free(self);
  Py_DECREF(type);
}

void bind_group_base(py::module_& module) {
  static PyGetSetDef properties[] = {{"_handle", get_handle, set_handle, nullptr, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_getset, properties},
                         {Py_tp_setattro, reinterpret_cast<void*>(set_attribute)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(deallocate_group)},
                         {}};
  PyType_Spec spec{"rankwise._native.GroupBase", sizeof(GroupBase), 0, Py_TPFLAGS_BASETYPE, slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw py::error_already_set();
  group_base_type = reinterpret_cast<PyTypeObject*>(type);
  module.attr("GroupBase") = py::handle(type);
}

Group form_group(bool as_default, std::string backend, std::optional<int> rank,
                 std::optional<int> world_size, std::optional<std::string> master_addr,
                 std::optional<int> master_port, std::shared_ptr<RendezvousStore> store,
                 std::optional<std::string> device, Timeout timeout,
                 std::optional<std::string> token, std::optional<bool> join,
                 std::string nccl_library) {
  const GroupOptions options{.backend = std::move(backend),
                             .rank = rank,
                             .world_size = world_size,
                             .master_addr = std::move(master_addr),
                             .master_port = master_port,
                             .store = std::move(store),
                             .device = std::move(device),
                             .timeout = timeout,
                             .token = std::move(token),
                             .nccl_library = std::move(nccl_library),
                             .join = join};
  return as_default ? init_process_group(options) : Group(options);
}

Group form_independent_group(std::string id, std::vector<int> global_ranks,
                             std::optional<Group> world, bool across_launches, std::string backend,
                             int rank, int size, std::shared_ptr<RendezvousStore> store,
                             std::optional<std::string> device, Timeout timeout,
                             std::string nccl_library, std::optional<std::string> master_addr,
                             std::optional<int> master_port, bool join,
                             std::optional<std::string> token) {
  const detail::IndependentGroup group{std::move(id), std::move(global_ranks), std::move(world),
                                       across_launches};
  return group.form({.backend = std::move(backend),
                     .rank = join ? std::nullopt : std::optional(rank),
                     .world_size = join ? std::nullopt : std::optional(size),
                     .master_addr = std::move(master_addr),
                     .master_port = master_port,
                     .store = std::move(store),
                     .device = std::move(device),
                     .timeout = timeout,
                     .token = std::move(token),
                     .nccl_library = std::move(nccl_library),
                     .join = join});
}

/// Returns nothing if the group stays as it is, so that Python can return the same object.
std::optional<Group> grow_group(const Group& group, Timeout timeout) {
  Group grown = group.grow(timeout);
  return grown != group ? std::optional(std::move(grown)) : std::nullopt;
}

/// Returns an array of bytes, whose base owns the memory.
py::array empty_bytes(const Group& group, std::size_t count, std::size_t element_bytes) {
  using Memory = std::shared_ptr<std::byte>;
  await_earlier_calls();
  auto memory =
      std::make_unique<Memory>(without_gil([&] { return group.empty(count, element_bytes); }));
  auto* const data = reinterpret_cast<std::uint8_t*>(memory->get());
  const py::capsule owner(memory.release(), [](void* held) { delete static_cast<Memory*>(held); });
  return py::array_t<std::uint8_t>(static_cast<py::ssize_t>(count * element_bytes), data, owner);
}

/// Makes an object whose attributes are the default group and the Session's worker, or None. Unlike
/// the result of a native function, torch.compile can read those, and notices when they change.
py::object make_current() {
  const getter get_group = [](PyObject* /*self*/, void* /*closure*/) {
    return translating_errors([] {
      const bool exists = !current_worker().is_none() || is_initialized();
      return (exists ? current_default_group() : py::none()).release().ptr();
    });
  };
  const getter get_worker = [](PyObject* /*self*/, void* /*closure*/) {
    return current_worker().inc_ref().ptr();
  };
  static PyGetSetDef properties[] = {{"group", get_group, nullptr, nullptr, nullptr},
                                     {"worker", get_worker, nullptr, nullptr, nullptr},
                                     {}};
  PyType_Slot slots[] = {{Py_tp_getset, properties}, {}};
  PyType_Spec spec{"rankwise._native.Current", sizeof(PyObject), 0, 0, slots};
  const auto type = py::reinterpret_steal<py::object>(PyType_FromSpec(&spec));
  if (!type) throw py::error_already_set();
  return type();
}

void bind_default_group(py::module_& module) {
  module.def("wrap_default_group_with", [](py::handle wrap) { assign(wrap_handle, wrap); });
  module.def("default_group", current_default_group);
  module.def("on_new_default_group",
             [](py::handle listener) { assign(default_listener, listener); });
  module.attr("current") = make_current();
  module.def("set_worker", [](py::handle worker, bool all_threads) {
    assign(all_threads ? process_worker : thread_worker, worker);
    if (all_threads) announce_default_group();
  });
  module.def("set_worker_group", [](py::handle worker, py::handle group) {
    if (group.is(worker.attr("group"))) return;
    worker.attr("group") = group;
    announce_default_group();
  });
  module.def("shrink", shrink, InOrder());
  module.def("set_default_group", detail::set_default_group, Unlocked());
  module.def("destroy_process_group", [] {
    await_earlier_calls();
    without_gil(destroy_process_group);
    assign(default_wrapper, Py_None);
  });
  module.def("get_rank", get_rank);
  module.def("get_world_size", get_world_size);
  module.def("get_local_rank", get_local_rank);
  module.def("get_master_addr", get_master_addr);
  module.def("get_master_port", get_master_port);
  module.def("get_free_ports", get_free_ports);
}

/// The other side of rankwise/python.h. A capsule is valid only during the call that passes it.
void bind_capsules(py::module_& module) {
  module.def("capsule_of", [](py::handle object) {
    const GroupBase* const wrapper = as_group(object.ptr());
    if (wrapper == nullptr || wrapper->group == nullptr) {
      throw py::type_error(std::string("expected a rankwise.Group, not ") +
                           Py_TYPE(object.ptr())->tp_name);
    }
    return py::capsule(wrapper->group, kGroupCapsule);
  });
  module.def("group_in", [](py::handle capsule) {
    const auto* group = static_cast<Group*>(PyCapsule_GetPointer(capsule.ptr(), kGroupCapsule));
    if (group == nullptr) throw py::error_already_set();
    return py::handle(wrap_handle)(Group(*group));
  });
}

}  // namespace

GroupBase* as_group(PyObject* object) {
  return PyObject_TypeCheck(object, group_base_type) ? reinterpret_cast<GroupBase*>(object)
                                                     : nullptr;
}

py::object current_default_group() {
  if (const py::handle worker = current_worker(); !worker.is_none()) return worker.attr("group");
  // C++ code may have replaced the group.
  if (default_wrapper == nullptr || !detail::is_default_group(*as_group(default_wrapper)->group)) {
    py::object wrapper = py::handle(wrap_handle)(default_group());
    assign(default_wrapper, wrapper);
    announce_default_group();
    return wrapper;
  }
  return py::reinterpret_borrow<py::object>(default_wrapper);
}

void bind_groups(py::module_& module) {
  py::class_<Group, std::unique_ptr<Group, DeleteWithoutGil>>(module, "Handle")
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("local_rank", &Group::local_rank)
      .def_property_readonly("backend", &Group::backend)
      .def_property_readonly("device", &Group::device)
      .def_property_readonly("id", &Group::id)
      .def_property_readonly("global_ranks", &Group::global_ranks)
      .def_property_readonly("joined", &Group::joined)
      .def_property("timeout", &Group::timeout, &Group::set_timeout)
      .def("address", &Group::address)
      .def("derive_secret", &Group::derive_secret)
      .def("failed", &Group::failed)
      .def("closed", &Group::closed)
      .def("refuse", refuse)
      .def("drain", &Group::drain, InOrder())
      .def("empty", empty_bytes)
      .def("split", &Group::split, InOrder())
      .def("split_by_host", &Group::split_by_host, InOrder())
      .def("new_group", &Group::new_group, InOrder())
      .def("subgroup", &Group::subgroup, InOrder())
      .def("shrink", &Group::shrink, InOrder())
      .def("grow", grow_group, InOrder())
      .def("history", &Group::history, Unlocked())
      .def(
          "export_trace",
          [](const Group& group, const std::string& path) { group.export_trace(path); }, Unlocked())
      .def("abort", &Group::abort, Unlocked())
      .def("close", &Group::close, InOrder());
  module.def("join", form_group, Unlocked());
  module.def("form_independent_group", form_independent_group, py::arg("id"),
             py::arg("global_ranks"), py::arg("world"), py::arg("across_launches"),
             py::arg("backend"), py::arg("rank"), py::arg("size"), py::arg("store"),
             py::arg("device"), py::arg("timeout"), py::arg("nccl_library"),
             py::arg("master_addr") = py::none(), py::arg("master_port") = py::none(),
             py::arg("join") = false, py::arg("token") = py::none(), Unlocked());
  module.def("finish_independent_groups", detail::finish_independent_groups, Unlocked());
  module.def("derive_token", detail::derive_token, Unlocked());
  bind_group_base(module);
  bind_default_group(module);
  bind_capsules(module);
}

}  // namespace rankwise::python
