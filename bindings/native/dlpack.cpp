#include "dlpack.h"

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "operand.h"

namespace rankwise::python {
namespace {

// The DLPack 1.x ABI. Distributions still ship 0.6, which has no versioned tensor.

struct Tensor {
  std::byte* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  ///< In elements. Null for row-major order.
  std::uint64_t byte_offset;
};

struct VersionedTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

constexpr std::uint64_t kReadOnly = 1;
constexpr std::uint64_t kCopied = 2;
constexpr std::int32_t kCpu = 1;
constexpr std::int32_t kCuda = 2;
constexpr std::int32_t kPinnedForCuda = 3;
constexpr std::int32_t kManagedByCuda = 13;

enum Code : std::uint8_t { Int, UInt, Float, Handle, BFloat, Complex, Bool, FirstFloat8 };

constexpr std::array kFloat8Names = {"float8_e3m4",     "float8_e4m3",     "float8_e4m3b11fnuz",
                                     "float8_e4m3fn",   "float8_e4m3fnuz", "float8_e5m2",
                                     "float8_e5m2fnuz", "float8_e8m0fnu"};

py::dtype dtype_of(const Tensor& tensor) {
  const int size = tensor.bits / 8;
  const std::size_t float8 = tensor.code - FirstFloat8;
  if (tensor.lanes == 1 && size > 0 && tensor.bits % 8 == 0) {
    if (tensor.code == BFloat && size == 2) return stand_in("bfloat16", size);
    if (tensor.code == Complex && size == 4) return stand_in("complex32", size);
    if (float8 < kFloat8Names.size() && size == 1) return stand_in(kFloat8Names[float8], size);
    if (tensor.code < FirstFloat8 && tensor.code != Handle && tensor.code != BFloat) {
      return py::dtype("iuf  cb"[tensor.code] + std::to_string(size));
    }
  }
  throw py::type_error("the array's DLPack dtype (code " + std::to_string(tensor.code) + ", " +
                       std::to_string(tensor.lanes) + " x " + std::to_string(tensor.bits) +
                       " bits) is not supported; view it as uint8");
}

struct Unpacked {
  const Tensor* tensor;
  bool writable = true;
};

Unpacked unpack(const py::capsule& capsule) {
  const std::string_view name = capsule.name() != nullptr ? capsule.name() : "";
  if (name == "dltensor") return {capsule.get_pointer<Tensor>()};
  if (name != "dltensor_versioned" || capsule.get_pointer<VersionedTensor>()->major != 1) {
    throw py::type_error("__dlpack__ did not return an unused capsule of DLPack 0.x or 1.x");
  }
  const auto* versioned = capsule.get_pointer<VersionedTensor>();
  // A result written to a copy would be lost.
  return {&versioned->tensor, (versioned->flags & (kReadOnly | kCopied)) == 0};
}

[[noreturn]] void refuse_device() {
  throw py::value_error("the array is neither in host memory nor on a CUDA GPU; move it first");
}

/// A NumPy view of the host memory in a capsule. Unlike numpy.from_dlpack it takes bfloat16 and the
/// 8-bit floats, as stand-in dtypes.
py::array view_dlpack(const py::capsule& capsule) {
  const auto [tensor, writable] = unpack(capsule);
  if (tensor->device_type != kCpu && tensor->device_type != kPinnedForCuda) refuse_device();

  const py::dtype dtype = dtype_of(*tensor);
  std::vector<py::ssize_t> shape(tensor->shape, tensor->shape + tensor->ndim);
  std::vector<py::ssize_t> strides;
  for (int axis = 0; tensor->strides != nullptr && axis < tensor->ndim; ++axis) {
    strides.push_back(tensor->strides[axis] * dtype.itemsize());
  }
  // The capsule stays unused, so its own destructor frees the tensor, after the view has gone.
  const std::byte* data = tensor->data != nullptr ? tensor->data + tensor->byte_offset : nullptr;
  py::array view(dtype, std::move(shape), std::move(strides), data, capsule);
  if (data == nullptr && view.size() > 0) throw py::value_error("the array has no memory");
  if (!writable) view.attr("setflags")(false);
  return view;
}

}  // namespace

GpuMemory::GpuMemory(py::capsule exported, std::uintptr_t stream) : capsule(std::move(exported)) {
  const auto [tensor, may_write] = unpack(capsule);
  if (tensor->device_type != kCuda && tensor->device_type != kManagedByCuda) refuse_device();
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
  py::class_<GpuMemory>(module, "GpuMemory")
      .def(py::init<py::capsule, std::uintptr_t>())
      .def_readonly("shape", &GpuMemory::shape)
      .def_readonly("dtype", &GpuMemory::dtype)
      .def_readwrite("writable", &GpuMemory::writable)
      .def_readonly("contiguous", &GpuMemory::contiguous)
      .def_readonly("repeats", &GpuMemory::repeats)
      .def_property_readonly("device",
                             [](const GpuMemory& self) { return self.buffer.gpu.device; });
}

}  // namespace rankwise::python
