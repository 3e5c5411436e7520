#include "dlpack.h"

#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dlpack_abi.h"
#include "operand.h"

namespace rankwise::python {
namespace {

using namespace dlpack;  // NOLINT(google-build-using-namespace)

constexpr std::array kFloat8Names = {"float8_e3m4",     "float8_e4m3",     "float8_e4m3b11fnuz",
                                     "float8_e4m3fn",   "float8_e4m3fnuz", "float8_e5m2",
                                     "float8_e5m2fnuz", "float8_e8m0fnu"};

py::dtype dtype_of(const Tensor& tensor) {
  const int size = tensor.bits / 8;
  const std::size_t float8 = tensor.code - FirstFloat8;
  if (tensor.lanes == 1 && size > 0 && tensor.bits % 8 == 0) {
    if (tensor.code == BFloat && size == 2) return placeholder_dtype("bfloat16", size);
    if (tensor.code == Complex && size == 4) return placeholder_dtype("complex32", size);
    if (float8 < kFloat8Names.size() && size == 1)
      return placeholder_dtype(kFloat8Names[float8], size);
    if (tensor.code < FirstFloat8 && tensor.code != Handle && tensor.code != BFloat) {
      return py::dtype("iuf  cb"[tensor.code] + std::to_string(size));
    }
  }
  throw py::type_error("the array's DLPack dtype (code " + std::to_string(tensor.code) + ", " +
                       std::to_string(tensor.lanes) + " x " + std::to_string(tensor.bits) +
                       " bits) is not supported; view it as uint8");
}

struct CapsuleContents {
  const Tensor* tensor;
  bool writable = true;
};

std::string_view capsule_name(const py::capsule& capsule) {
  return capsule.name() != nullptr ? capsule.name() : "";
}

CapsuleContents contents_of(const py::capsule& capsule) {
  const std::string_view name = capsule_name(capsule);
  if (name == "dltensor") return {&capsule.get_pointer<LegacyTensor>()->tensor};
  if (name != "dltensor_versioned" || capsule.get_pointer<VersionedTensor>()->major != 1) {
    throw py::type_error("__dlpack__ did not return an unused capsule of DLPack 0.x or 1.x");
  }
  const auto* versioned = capsule.get_pointer<VersionedTensor>();
  // A result written to a copy would be lost.
  return {&versioned->tensor, (versioned->flags & (kReadOnly | kCopied)) == 0};
}

/// The address of the deleter, if the capsule is from before DLPack 1.0.
std::optional<std::uintptr_t> legacy_deleter(const py::capsule& capsule) {
  if (capsule_name(capsule) != "dltensor") return std::nullopt;
  return reinterpret_cast<std::uintptr_t>(capsule.get_pointer<LegacyTensor>()->deleter);
}

bool lies_in(const py::capsule& capsule, std::uintptr_t address, std::size_t size) {
  return contents_of(capsule).tensor->lies_in(address, size);
}

[[noreturn]] void throw_wrong_device() {
  throw py::value_error("the array is neither in host memory nor on a CUDA GPU; move it first");
}

/// A NumPy view of the host memory in a capsule. Unlike numpy.from_dlpack it takes bfloat16 and the
/// 8-bit floats, as placeholder dtypes. The view holds `owner`, which keeps the memory alive. That
/// may be the capsule: it stays unused, so its own destructor frees the tensor.
py::array view_dlpack(const py::capsule& capsule, py::handle owner) {
  const auto [tensor, writable] = contents_of(capsule);
  if (tensor->device_type != kCpu && tensor->device_type != kPinnedForCuda) throw_wrong_device();

  const py::dtype dtype = dtype_of(*tensor);
  std::vector<py::ssize_t> shape(tensor->shape, tensor->shape + tensor->ndim);
  std::vector<py::ssize_t> strides;
  for (int axis = 0; tensor->strides != nullptr && axis < tensor->ndim; ++axis) {
    strides.push_back(tensor->strides[axis] * dtype.itemsize());
  }
  const std::byte* data = tensor->data != nullptr ? tensor->data + tensor->byte_offset : nullptr;
  py::array view(dtype, std::move(shape), std::move(strides), data, owner);
  if (data == nullptr && view.size() > 0) throw py::value_error("the array has no memory");
  if (!writable) view.attr("setflags")(false);
  return view;
}

/// Only contiguous memory is judged, since a call reads a copy of any other.
bool may_overlap(const GpuMemory& a, const GpuMemory& b) {
  const auto begins_before_end = [](const GpuMemory& one, const GpuMemory& other) {
    const auto end = reinterpret_cast<std::uintptr_t>(other.buffer.data) +
                     other.buffer.count * other.dtype.itemsize();
    return reinterpret_cast<std::uintptr_t>(one.buffer.data) < end;
  };
  return a.contiguous && b.contiguous && begins_before_end(a, b) && begins_before_end(b, a);
}

}  // namespace

GpuMemory::GpuMemory(py::capsule exported, std::uintptr_t stream) : capsule(std::move(exported)) {
  const auto [tensor, may_write] = contents_of(capsule);
  if (tensor->device_type != kCuda && tensor->device_type != kManagedByCuda) throw_wrong_device();
  writable = may_write;
  dtype = dtype_of(*tensor);
  shape = py::tuple(tensor->ndim);
  std::int64_t count = 1;
  for (int axis = tensor->ndim - 1; axis >= 0; --axis) {
    const std::int64_t length = tensor->shape[axis];
    if (tensor->strides != nullptr && length > 1) {
      contiguous &= tensor->strides[axis] == count;
      repeats |= tensor->strides[axis] == 0;
    }
    shape[axis] = length;
    count *= length;
  }
  contiguous |= count == 0;
  buffer = Buffer(count == 0 ? nullptr : tensor->data + tensor->byte_offset, count)
               .on_gpu(tensor->device_id, reinterpret_cast<void*>(stream));
}

void bind_dlpack(py::module_& module) {
  module.def("view_dlpack", view_dlpack);
  module.def("legacy_deleter", legacy_deleter);
  module.def("lies_in", lies_in);
  py::class_<GpuMemory>(module, "GpuMemory")
      .def(py::init<py::capsule, std::uintptr_t>())
      .def_readonly("shape", &GpuMemory::shape)
      .def_readonly("dtype", &GpuMemory::dtype)
      .def_readwrite("writable", &GpuMemory::writable)
      .def_readonly("contiguous", &GpuMemory::contiguous)
      .def_readonly("repeats", &GpuMemory::repeats)
      .def("overlaps", may_overlap)
      .def_property_readonly("device",
                             [](const GpuMemory& self) { return self.buffer.gpu.device; });
}

}  // namespace rankwise::python
