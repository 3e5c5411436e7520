#include "runner.h"

#include "call.h"

namespace rankwise::python {
namespace {

struct Runner {
  py::object owner;
  const Group& group = owner.cast<const Group&>();
};

const Group& group_in(PyObject* capsule) {
  return static_cast<Runner*>(PyCapsule_GetPointer(capsule, nullptr))->group;
}

PyObject* run(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  return for_python([&] {
    const Group& group = group_in(capsule);
    Call call(group, {arguments, static_cast<std::size_t>(count)});
    return call.take_result(run_without_gil(group, call.op())).release().ptr();
  });
}

PyMethodDef definition{"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run)),
                       METH_FASTCALL, nullptr};

}  // namespace

py::object make_runner(const py::object& group) {
  const py::capsule self(new Runner{group}, [](void* gone) { delete static_cast<Runner*>(gone); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

const Group* group_of(py::handle runner) {
  const bool is_ours = PyCFunction_CheckExact(runner.ptr()) &&
                       reinterpret_cast<PyCFunctionObject*>(runner.ptr())->m_ml == &definition;
  return is_ours ? &group_in(PyCFunction_GET_SELF(runner.ptr())) : nullptr;
}

}  // namespace rankwise::python
