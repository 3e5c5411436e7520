#include "strided_copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace rankwise::python {

StridedCopy::StridedCopy(const pybind11::array& array, std::size_t swap,
                         std::optional<std::vector<Field>> fields)
    : first_(static_cast<std::byte*>(const_cast<void*>(array.data()))),
      bytes_(array.nbytes()),
      swap_(swap),
      fields_(std::move(fields)),
      run_(array.itemsize()),
      copy_(new std::byte[bytes_]) {
  for (int axis = 0; axis < array.ndim(); ++axis) {
    if (array.shape(axis) > 1) axes_.push_back({array.shape(axis), array.strides(axis)});
  }
  for (; !fields_ && !axes_.empty() && std::cmp_equal(axes_.back().stride, run_);
       axes_.pop_back()) {
    run_ *= axes_.back().length;
  }
  if (axes_.empty()) axes_.push_back({1, static_cast<std::ptrdiff_t>(run_)});
}

bool StridedCopy::may_overlap() const {
  std::vector<Axis> axes = axes_;
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  auto extent = static_cast<std::ptrdiff_t>(run_);
  for (const auto& [length, stride] : axes) {
    if (std::abs(stride) < extent) return true;
    extent += (length - 1) * std::abs(stride);
  }
  return false;
}

/// Copies the elements along `axis` and the axes inside it. Returns the end of their packed bytes.
template <bool Packs>
std::byte* StridedCopy::walk(std::size_t axis, std::byte* strided, std::byte* packed) const {
  const Axis along = axes_[axis];
  if (axis + 1 < axes_.size()) {
    for (std::ptrdiff_t i = 0; i < along.length; ++i) {
      packed = walk<Packs>(axis + 1, strided + i * along.stride, packed);
    }
    return packed;
  }
  if (fields_) {
    for (std::ptrdiff_t i = 0; i < along.length; ++i, packed += run_, strided += along.stride) {
      if (Packs) std::memset(packed, 0, run_);
      for (const auto& [offset, size] : *fields_) {
        std::memcpy((Packs ? packed : strided) + offset, (Packs ? strided : packed) + offset, size);
      }
    }
    return packed;
  }
  const auto copy_runs = [&](auto run) {
    for (std::ptrdiff_t i = 0; i < along.length; ++i, packed += run) {
      std::byte* place = strided + i * along.stride;
      std::memcpy(Packs ? packed : place, Packs ? place : packed, run);
    }
    return packed;
  };
  // A constant size turns the copy into one move.
  if (run_ == 2) return copy_runs(std::integral_constant<std::size_t, 2>());
  if (run_ == 4) return copy_runs(std::integral_constant<std::size_t, 4>());
  if (run_ == 8) return copy_runs(std::integral_constant<std::size_t, 8>());
  return copy_runs(run_);
}

void StridedCopy::swap_bytes() const {
  for (std::size_t at = 0; swap_ > 1 && at < bytes_; at += swap_) {
    std::reverse(data() + at, data() + at + swap_);
  }
}

void StridedCopy::pack() const {
  walk<true>(0, first_, data());
  swap_bytes();
}

void StridedCopy::unpack() const {
  swap_bytes();
  walk<false>(0, first_, data());
  swap_bytes();  // A receive that is cancelled gives its message back from the copy.
}

}  // namespace rankwise::python
