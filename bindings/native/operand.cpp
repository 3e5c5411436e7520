#include "operand.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "dlpack.h"

namespace rankwise::python {
namespace {

constexpr std::string_view kPlaceholderPrefix = "rankwise.";

/// Marks in `used` the bytes that the fields of a record at `offset` occupy.
void add_fields(const py::dtype& dtype, std::size_t offset, std::vector<bool>& used) {
  const auto size = static_cast<std::size_t>(dtype.itemsize());
  if (const auto base = dtype.attr("base").cast<py::dtype>();
      !base.is(dtype) && base.has_fields()) {
    for (std::size_t at = 0; at < size; at += base.itemsize()) add_fields(base, offset + at, used);
  } else if (dtype.has_fields()) {
    for (const py::handle name : dtype.attr("names")) {
      const auto field = dtype.attr("fields")[name].cast<py::tuple>();
      add_fields(field[0].cast<py::dtype>(), offset + field[1].cast<std::size_t>(), used);
    }
  } else {
    std::fill_n(used.begin() + static_cast<std::ptrdiff_t>(offset), size, true);
  }
}

/// Whether the gaps in a record are padding. In a view of some fields they hold the other fields.
bool gaps_are_padding(const py::array& view, bool written) {
  if (view.owndata()) return true;
  if (!py::isinstance<py::array>(view.base())) return false;
  const auto base = py::reinterpret_borrow<py::array>(view.base());
  if (base.dtype().has_fields()) return base.owndata() && base.dtype().equal(view.dtype());
  // Plain bytes do not tell what else they hold, so their gaps are never written.
  return !written && view.dtype().attr("isalignedstruct").cast<bool>();
}

/// The runs of an element's bytes that belong to the view, or nothing if all do.
std::optional<std::vector<StridedCopy::Field>> fields_between_gaps(const py::array& view,
                                                                   bool written) {
  const py::dtype dtype = view.dtype();
  if (!dtype.has_fields() || gaps_are_padding(view, written)) return std::nullopt;
  std::vector<bool> used(dtype.itemsize());
  add_fields(dtype, 0, used);
  if (std::find(used.begin(), used.end(), false) == used.end()) return std::nullopt;
  std::vector<StridedCopy::Field> fields;
  for (std::size_t at = 0; at < used.size(); ++at) {
    if (!used[at]) continue;
    if (at == 0 || !used[at - 1]) fields.push_back({at, 0});
    ++fields.back().size;
  }
  return fields;
}

[[noreturn]] void throw_read_only() {
  throw py::value_error(
      "the array is read-only, and the call would write to it; pass a copy, or a writable `out`");
}

Buffer buffer_of(const GpuMemory& memory, bool written) {
  if (written && !memory.writable) throw_read_only();
  if (!memory.contiguous) throw py::value_error("the GPU array is not contiguous");
  const std::optional<DType> number = number_type(memory.dtype);
  Buffer buffer = memory.buffer;
  buffer.dtype = number ? *number : DType::named(dtype_name(memory.dtype), memory.dtype.itemsize());
  return buffer;
}

}  // namespace

std::optional<DType> number_type(const py::dtype& dtype) {
  constexpr int kLastBuiltIn = 23;  // Later types, such as ml_dtypes', reuse the kind letters.
  if (dtype.num() > kLastBuiltIn) return std::nullopt;
  const auto size = static_cast<std::size_t>(dtype.itemsize());
  switch (dtype.kind()) {
    case 'b':
      return DType::Bool;
    case 'i':
      return static_cast<DType::Code>(DType::Int8 + std::countr_zero(size));
    case 'u':
      return static_cast<DType::Code>(DType::UInt8 + std::countr_zero(size));
    case 'f':
      if (size > 8) return std::nullopt;
      return size == 2 ? DType::Float16 : size == 4 ? DType::Float32 : DType::Float64;
    case 'c':
      if (size > 16) return std::nullopt;
      return size == 8 ? DType::Complex64 : DType::Complex128;
    default:
      return std::nullopt;
  }
}

py::dtype placeholder_dtype(const std::string& name, int size) {
  py::list fields;
  fields.append(
      py::make_tuple(std::string(kPlaceholderPrefix) + name, py::str("V{}").format(size)));
  return py::dtype::from_args(fields);
}

std::string dtype_name(const py::dtype& dtype) {
  if (dtype.attr("hasobject").cast<bool>()) {
    throw py::type_error("an array of dtype " + std::string(py::str(dtype)) +
                         " holds pointers, which mean nothing on another rank; use a call for "
                         "objects, such as broadcast_object or all_gather_object");
  }
  if (dtype.has_fields() && py::len(dtype.attr("names")) == 1) {
    const auto field = dtype.attr("names")[py::int_(0)].cast<std::string>();
    if (field.starts_with(kPlaceholderPrefix)) return field.substr(kPlaceholderPrefix.size());
  }
  // A registered type's text hides its byte order.
  if (dtype.kind() == 'V' && !dtype.has_fields() && dtype.byteorder() == kForeignOrder) {
    throw py::type_error("an array of byte-swapped " + dtype.attr("name").cast<std::string>() +
                         " is not supported; convert it to native byte order");
  }
  return py::str(dtype);
}

Operand::Operand(py::handle array, bool written) {
  if (array.is_none()) return;
  array_ = py::reinterpret_borrow<py::object>(array);
  if (!py::isinstance<py::array>(array)) {
    const auto& memory = array.cast<const GpuMemory&>();
    for (const py::handle length : memory.shape) gpu_shape_.push_back(length.cast<std::int64_t>());
    buffer_ = buffer_of(memory, written).with_shape(gpu_shape_);
    return;
  }
  const auto view = py::reinterpret_borrow<py::array>(array);
  if (written && !view.writeable()) throw_read_only();
  const py::dtype dtype = view.dtype();
  const std::optional<DType> number = number_type(dtype);
  buffer_ = {const_cast<void*>(view.data()), static_cast<std::size_t>(view.size()),
             number ? *number : DType::named(dtype_name(dtype), dtype.itemsize())};
  buffer_.shape = {view.shape(), static_cast<std::size_t>(view.ndim())};

  const bool swapped = number && dtype.byteorder() == kForeignOrder;
  auto fields = fields_between_gaps(view, written);
  const bool is_dense = !swapped && !fields && (view.flags() & py::array::c_style) != 0;
  if (buffer_.count == 0 || is_dense) return;
  const std::size_t component = buffer_.dtype.size() / (dtype.kind() == 'c' ? 2 : 1);
  copy_ = std::make_unique<StridedCopy>(view, swapped ? component : 1, std::move(fields));
  buffer_.data = copy_->data();
  if (written && copy_->may_overlap()) {
    throw py::value_error(
        "the array's elements overlap in memory, as those of an expanded or broadcast view do, so "
        "it cannot take a result; pass a copy, or another `out`");
  }
}

}  // namespace rankwise::python
