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
constexpr std::int32_t kPinnedForCuda = 3;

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

}  // namespace

py::array view_dlpack(const py::capsule& capsule) {
  const std::string_view name = capsule.name() != nullptr ? capsule.name() : "";
  const Tensor* tensor = nullptr;
  bool writable = true;
  if (name == "dltensor") {
    tensor = capsule.get_pointer<Tensor>();
  } else if (name == "dltensor_versioned" && capsule.get_pointer<VersionedTensor>()->major == 1) {
    const auto* versioned = capsule.get_pointer<VersionedTensor>();
    tensor = &versioned->tensor;
    // A result written to a copy would be lost.
    writable = (versioned->flags & (kReadOnly | kCopied)) == 0;
  } else {
    throw py::type_error("__dlpack__ did not return an unused capsule of DLPack 0.x or 1.x");
  }
  if (tensor->device_type != kCpu && tensor->device_type != kPinnedForCuda) {
    throw py::value_error("the array is not in host memory; move it to the CPU first");
  }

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

}  // namespace rankwise::python
