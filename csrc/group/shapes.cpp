#include "group/shapes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <vector>

#include "backends/interface/shape.h"
#include "group/checks.h"

namespace rankwise::group {
namespace {

using backends::Dimensions;
using backends::shape_code;
using backends::shapes_meet;
using Shape = std::vector<std::int64_t>;

std::string show(Dimensions shape) {
  return fmt::format("({}{})", fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
}

[[noreturn]] void refuse_output(const Op& op, Dimensions result) {
  refuse(op,
         "the result has shape {}, and the output has shape {}; give the output "
         "that shape, or make it flat",
         show(result), show(op.output.shape));
}

/// The dimensions that are longer than 1, of a buffer that has two or more elements.
class Squeezed {
 public:
  explicit Squeezed(const ConstBuffer& buffer) {
    for (const std::int64_t dimension : buffer.shape) {
      if (dimension > 1) dimensions_[size_++] = dimension;
    }
    if (size_ == 0) dimensions_[size_++] = static_cast<std::int64_t>(buffer.count);
  }

  std::int64_t& first() { return dimensions_[0]; }
  Dimensions all() const { return {dimensions_.data(), size_}; }
  Dimensions rest() const { return all().subspan(1); }

 private:
  std::array<std::int64_t, 64> dimensions_;  ///< More would overflow the buffer's count.
  std::size_t size_ = 0;
};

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
  const Dimensions output = op.output.shape;
  if (output.size() < 2 || op.input.count < 2) return input;
  if (output[0] == size && std::ranges::equal(output.subspan(1), op.input.shape)) return input;
  Squeezed part(op.input);
  Squeezed whole(op.output);
  const Dimensions row = whole.rest();
  if (row.empty()) return input;
  if (whole.first() == size && shapes_meet(input, shape_code(row))) {
    // Flat rows are ambiguous if the output is also the inputs side by side.
    const bool side_by_side = input != 0 && row.size() == 1 && part.first() == size;
    if (!side_by_side) return input != 0 ? input : shape_code(row);
  }
  if (std::ranges::equal(row, part.rest())) return input;
  const Dimensions given = op.input.shape.empty() ? part.all() : op.input.shape;
  Shape stacked(given.begin(), given.end());
  stacked.insert(stacked.begin(), size);
  refuse_output(op, stacked);
}

/// The output is one rank's block of the input's rows. Returns the code of that block's shape.
std::uint64_t check_part(const Op& op, int size) {
  const std::uint64_t output = shape_code(op.output.shape);
  if (shape_code(op.input.shape) == 0) return output;
  Squeezed part(op.input);
  if (part.first() % size != 0) {
    if (output == 0) return 0;
    refuse_output(op, Shape{static_cast<std::int64_t>(op.output.count)});
  }
  part.first() /= size;
  const std::uint64_t code = shape_code(part.all());
  if (!shapes_meet(code, output)) refuse_output(op, part.all());
  return code != 0 ? code : output;
}

/// The number of rows may differ between ranks, so the code is that of two of them.
std::uint64_t code_of_two_rows(Dimensions rows) {
  Shape two_rows(rows.begin(), rows.end());
  two_rows.front() = 2;
  return shape_code(two_rows);
}

std::uint64_t row_code(const ConstBuffer& rows) {
  if (rows.shape.size() < 2) return 0;
  const bool is_flat = rows.shape.front() < 2 && shape_code(rows.shape.subspan(1)) == 0;
  return is_flat ? 0 : code_of_two_rows(rows.shape);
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

}  // namespace

void check_shape(const Op& op, const ConstBuffer& buffer) {
  std::size_t count = 1;
  bool valid = true;
  for (const std::int64_t dimension : buffer.shape) {
    valid &= dimension >= 0;
    valid &= !__builtin_mul_overflow(count, static_cast<std::size_t>(dimension), &count);
  }
  if (buffer.shape.empty() || (valid && count == buffer.count)) return;
  refuse(op, "a buffer of {} elements cannot have shape {}", buffer.count, show(buffer.shape));
}

std::uint64_t check_shapes(const Op& op, int size, bool is_root) {
  using enum OpKind;
  check_shape(op, op.input);
  check_shape(op, op.output);
  switch (op.kind) {
    case Broadcast:
    case AllReduce:
    case AllToAll:
    case Scan:
    case ExclusiveScan:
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
    case GatherV:
    case ScatterV:
      // These calls have no output. A caller whose parts may differ in any dimension gives an empty
      // one, with the rows that it expects of every rank.
      if (!op.output.shape.empty()) return code_of_two_rows(op.output.shape);
      if (op.kind == AllGatherV || op.kind == GatherV) return row_code(op.input);
      return op.kind == AllToAllV || is_root ? check_rows(op) : 0;
    default:
      return 0;
  }
}

}  // namespace rankwise::group
