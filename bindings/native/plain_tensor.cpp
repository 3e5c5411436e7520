#include "plain_tensor.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "bind.h"
#include "dlpack_abi.h"

namespace rankwise::python {
namespace {

/// What accept_tensors() was given. The GIL guards it, and it is never released.
struct Torch {
  const dlpack::ExchangeApi* api = nullptr;
  py::handle tensor_class, parameter_class, increment_version;
  py::handle untyped_storage, data_ptr, nbytes, is_neg, is_conj;  ///< Interned names of methods.
} torch;

std::optional<DType> number_type_of(const dlpack::Tensor& tensor) {
  const unsigned bytes = tensor.bits / 8;
  if (tensor.lanes != 1 || tensor.bits % 8 != 0 || !std::has_single_bit(bytes)) return std::nullopt;
  const auto counted_from = [&](DType::Code least) -> std::optional<DType> {
    if (bytes > 8) return std::nullopt;
    return static_cast<DType::Code>(least + std::countr_zero(bytes));
  };
  switch (tensor.code) {
    case dlpack::Int:
      return counted_from(DType::Int8);
    case dlpack::UInt:
      return counted_from(DType::UInt8);
    case dlpack::Bool:
      return DType::Bool;
    case dlpack::BFloat:
      return DType::BFloat16;
    case dlpack::Float:
      return bytes == 2 ? DType::Float16 : bytes == 4 ? DType::Float32 : DType::Float64;
    case dlpack::Complex:
      if (bytes < 8) return std::nullopt;
      return bytes == 8 ? DType::Complex64 : DType::Complex128;
    default:
      return std::nullopt;
  }
}

/// Returns null, and leaves no error set, if the method raises.
py::object ask(py::handle object, py::handle method) {
  PyObject* const result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
  if (result == nullptr) PyErr_Clear();
  return py::reinterpret_steal<py::object>(result);
}

bool says_no(py::handle object, py::handle method) { return ask(object, method).ptr() == Py_False; }

void accept_tensors(const py::capsule& api, py::handle tensor_class, py::handle parameter_class,
                    py::handle increment_version) {
  const auto* table = api.get_pointer<dlpack::ExchangeApi>();
  if (table->major != 1 || table->describe == nullptr) return;
  const auto name = PyUnicode_InternFromString;
  torch = {table,
           tensor_class.inc_ref(),
           parameter_class.inc_ref(),
           increment_version.inc_ref(),
           name("untyped_storage"),
           name("data_ptr"),
           name("nbytes"),
           name("is_neg"),
           name("is_conj")};
}

}  // namespace

bool PlainTensor::read(PyObject* value) {
  if (value == nullptr || torch.api == nullptr) return false;
  const py::handle type = py::type::handle_of(value);
  if (!type.is(torch.tensor_class) && !type.is(torch.parameter_class)) return false;

  // This comes first, because a storage that is shared until it is written moves in data_ptr().
  storage_ = ask(value, torch.untyped_storage);
  const py::object address = storage_ ? ask(storage_, torch.data_ptr) : py::object();
  const py::object size = address ? ask(storage_, torch.nbytes) : py::object();
  if (!size) return false;
  dlpack::Tensor tensor{};
  if (torch.api->describe(value, &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<DType> dtype = number_type_of(tensor);
  if (!dtype || tensor.device_type != dlpack::kCpu || tensor.ndim > std::ssize(shape_))
    return false;

  std::int64_t count = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const std::int64_t length = shape_[axis] = tensor.shape[axis];
    if (length > 1 && tensor.strides != nullptr && tensor.strides[axis] != count) return false;
    count *= length;
  }
  if (count == 0 || !tensor.lies_in(address.cast<std::uintptr_t>(), size.cast<std::size_t>()) ||
      !says_no(value, torch.is_neg) ||
      (tensor.code == dlpack::Complex && !says_no(value, torch.is_conj))) {
    return false;
  }
  buffer_ = {tensor.data + tensor.byte_offset, static_cast<std::size_t>(count), *dtype};
  buffer_.shape = {shape_.data(), static_cast<std::size_t>(tensor.ndim)};
  tensor_ = value;
  return true;
}

void PlainTensor::mark_written() const {
  if (tensor_ == nullptr) return;
  PyObject* const result = PyObject_CallOneArg(torch.increment_version.ptr(), tensor_);
  if (result == nullptr) throw py::error_already_set();
  Py_DECREF(result);
}

void bind_tensors(py::module_& module) { module.def("accept_tensors", accept_tensors); }

}  // namespace rankwise::python
