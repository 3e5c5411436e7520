// An extension module as a user of the pip package would write it.

#include <rankwise/python.h>
#include <rankwise/rankwise.h>

namespace {

/// Sums the ranks of a group, which for None is the default one.
PyObject* sum_of_ranks(PyObject* /*module*/, PyObject* given) try {
  const auto group = given == Py_None ? rankwise::default_group() : rankwise::python::to_cpp(given);
  if (!group) return nullptr;
  int sum = group->rank();
  group->all_reduce({&sum, 1});
  return PyLong_FromLong(sum);
} catch (const rankwise::Error& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

PyObject* reversed_world(PyObject* /*module*/, PyObject* /*nothing*/) {
  const rankwise::Group world = rankwise::default_group();
  return rankwise::python::to_python(world.split(0, -world.rank()).value());
}

}  // namespace

PyMODINIT_FUNC PyInit_extension() {  // NOLINT(readability-identifier-naming)
  static PyMethodDef functions[] = {{"sum_of_ranks", sum_of_ranks, METH_O, nullptr},
                                    {"reversed_world", reversed_world, METH_NOARGS, nullptr},
                                    {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT,
                            "extension",
                            nullptr,
                            -1,
                            functions,
                            nullptr,
                            nullptr,
                            nullptr,
                            nullptr};
  return PyModule_Create(&module);
}
