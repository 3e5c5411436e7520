#include "group/shapes.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "backends/interface/shape.h"

namespace rankwise::group {
namespace {

using backends::Dimensions;
using backends::shape_code;
using backends::shapes_meet;
using Shape = std::vector<std::int64_t>;

std::string show(Dimensions shape) {
  return fmt::format("({}{})", fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
}

[[noreturn]] void refuse(const Op& op, std::string_view problem) {
  throw std::invalid_argument(fmt::format("{}: {}", to_string(op.kind), problem));
}

[[noreturn]] void refuse_output(const Op& op, Dimensions result) {
  refuse(op, fmt::format("the result has shape {}, and the output has shape {}; give the output "
                         "that shape, or make it flat",
                         show(result), show(op.output.shape)));
}

/// The dimensions that are longer than 1.
Shape squeezed(const ConstBuffer& buffer) {
  Shape shape(buffer.shape.begin(), buffer.shape.end());
  if (shape.empty()) shape.push_back(static_cast<std::int64_t>(buffer.count));
  std::erase(shape, 1);
  return shape;
}

std::uint64_t check_alike(const Op& op) {
  const std::uint64_t input = shape_code(op.input.shape);
  if (op.input.shape.data() == op.output.shape.data()) return input;
  const std::uint64_t output = shape_code(op.output.shape);
  if (!shapes_meet(input, output)) refuse_output(op, op.input.shape);
  return input != 0 ? input : output;
}

/// The output has the ranks' inputs stacked, or joined along their first dimension.
std::uint64_t check_gathered(const Op& op, int size) {
  if (size == 1) return check_alike(op);
  const std::uint64_t input = shape_code(op.input.shape);
  if (shape_code(op.output.shape) == 0 || op.input.count == 1) return input;
  const Shape part = squeezed(op.input);
  const Shape whole = squeezed(op.output);
  const Dimensions row = Dimensions(whole).subspan(1);
  if (whole.front() == size && shapes_meet(input, shape_code(row))) {
    // Flat rows are ambiguous if the output is also the inputs side by side.
    const bool side_by_side = input != 0 && row.size() == 1 && part.front() == size;
    if (!side_by_side) return input != 0 ? input : shape_code(row);
  }
  if (std::ranges::equal(row, Dimensions(part).subspan(1))) return input;
  Shape stacked =
      op.input.shape.empty() ? part : Shape(op.input.shape.begin(), op.input.shape.end());
  stacked.insert(stacked.begin(), size);
  refuse_output(op, stacked);
}

/// The output is one rank's block of the input's rows. Returns the code of that block's shape.
std::uint64_t check_part(const Op& op, int size) {
  const std::uint64_t output = shape_code(op.output.shape);
  if (shape_code(op.input.shape) == 0) return output;
  Shape part = squeezed(op.input);
  if (part.front() % size != 0) {
    if (output == 0) return 0;
    refuse_output(op, Shape{static_cast<std::int64_t>(op.output.count)});
  }
  part.front() /= size;
  const std::uint64_t code = shape_code(part);
  if (!shapes_meet(code, output)) refuse_output(op, part);
  return code != 0 ? code : output;
}

std::uint64_t row_code(const ConstBuffer& rows) {
  return rows.shape.empty() ? 0 : shape_code(rows.shape.subspan(1));
}

std::uint64_t check_rows(const Op& op) {
  std::uint64_t common = 0;
  for (const ConstBuffer& part : op.parts) {
    check_shape(op, part);
    const std::uint64_t code = row_code(part);
    if (!shapes_meet(common, code)) refuse(op, "the parts' rows differ in shape");
    common = std::max(common, code);
  }
  return common;
}

/// An uneven call has no output. A caller whose parts may differ in any dimension gives an empty
/// one instead, whose other dimensions are those that it expects of every rank's rows, if it knows
/// any.
std::uint64_t expected_rows_code(const Op& op) {
  Shape two_rows(op.output.shape.begin(), op.output.shape.end());
  two_rows.front() = 2;
  return shape_code(two_rows);
}

}  // namespace

void check_shape(const Op& op, const ConstBuffer& buffer) {
  std::size_t count = 1;
  bool valid = true;
  for (const std::int64_t dimension : buffer.shape) {
    valid &= dimension >= 0 && !__builtin_mul_overflow(count, dimension, &count);
  }
  if (buffer.shape.empty() || (valid && count == buffer.count)) return;
  refuse(op, fmt::format("a buffer of {} elements cannot have shape {}", buffer.count,
                         show(buffer.shape)));
}

std::uint64_t check_shapes(const Op& op, int size, bool is_root) {
  using enum OpKind;
  check_shape(op, op.input);
  check_shape(op, op.output);
  switch (op.kind) {
    case Broadcast:
    case AllReduce:
    case AllToAll:
      return check_alike(op);
    case Reduce:
      return is_root ? check_alike(op) : shape_code(op.input.shape);
    case AllGather:
      return check_gathered(op, size);
    case Gather:
      return is_root ? check_gathered(op, size) : shape_code(op.input.shape);
    case Scatter:
    case LabelledScatter:
      return is_root ? check_part(op, size) : shape_code(op.output.shape);
    case ReduceScatter:
      check_part(op, size);
      return shape_code(op.input.shape);
    case AllGatherV:
    case AllToAllV:
      if (!op.output.shape.empty()) return expected_rows_code(op);
      if (op.kind == AllGatherV) return row_code(op.input);
      return check_rows(op);
    default:
      return 0;
  }
}

}  // namespace rankwise::group
