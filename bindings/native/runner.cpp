#include "runner.h"

#include "call.h"
#include "errors.h"

namespace rankwise::python {
namespace {

struct Runner {
  py::object owner;
  const Group& group = owner.cast<const Group&>();
};

PyObject* run(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  const Group& group = static_cast<Runner*>(PyCapsule_GetPointer(capsule, nullptr))->group;
  try {
    Call call(group, {arguments, static_cast<std::size_t>(count)});
    int sender = -1;
    {
      const WithoutGil released;
      sender = group.run(call.op());
    }
    return call.take_result(sender).release().ptr();
  } catch (const std::exception&) {
    translate(std::current_exception());
  } catch (const Interrupt&) {
    translate(std::current_exception());
  }
  return nullptr;
}

}  // namespace

py::object make_runner(const py::object& group) {
  static PyMethodDef method{"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run)),
                            METH_FASTCALL, nullptr};
  const py::capsule self(new Runner{group}, [](void* gone) { delete static_cast<Runner*>(gone); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

PyObject* run_with(PyObject* runner, std::span<PyObject* const> arguments) {
  return run(PyCFunction_GET_SELF(runner), arguments.data(), std::ssize(arguments));
}

}  // namespace rankwise::python
