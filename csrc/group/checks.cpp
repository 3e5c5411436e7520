#include "group/checks.h"

#include <fmt/format.h>

#include <cstddef>
#include <limits>

#include "group/p2p/transfer.h"
#include "group/shapes.h"
#include "kernels/reduce.h"
#include "rankwise/detail/tree.h"
#include "rankwise/error.h"

namespace rankwise::group {
namespace {

[[gnu::always_inline]] inline void check_buffer(const Op& op, const auto& buffer) {
  std::ptrdiff_t bytes = 0;
  if (__builtin_mul_overflow(buffer.count, buffer.dtype.size(), &bytes)) {
    refuse(op, "{} elements are more than memory can hold", buffer.count);
  }
  if (buffer.data == nullptr && bytes > 0) refuse(op, "a buffer of {} bytes is null", bytes);
}

/// Requires `whole` to have `parts` times the elements of `part`.
[[gnu::always_inline]] inline void check_pair(const Op& op, const auto& whole, const auto& part,
                                              std::size_t parts) {
  check_buffer(op, whole);
  check_buffer(op, part);
  if (whole.dtype != part.dtype) {
    refuse<DTypeError>(op, "the input is {} and the output is {}", op.input.dtype.name(),
                       op.output.dtype.name());
  }
  std::size_t needed = 0;
  if (__builtin_mul_overflow(part.count, parts, &needed) || whole.count != needed) {
    if (parts == 1) {
      refuse(op, "the input has {} elements and the output has {}", op.input.count,
             op.output.count);
    }
    refuse(op, "the input has {} elements and the output has {}; on {} ranks the {} needs {}",
           op.input.count, op.output.count, parts,
           op.kind == OpKind::AllGather || op.kind == OpKind::Gather ? "output" : "input", needed);
  }
}

void check_divisible(const Op& op, std::size_t size) {
  if (op.input.count % size != 0) {
    refuse(op, "{} elements do not divide among {} ranks", op.input.count, size);
  }
}

/// `place` is empty, or says where in a tree the array is.
[[noreturn]] void refuse_operator(const Op& op, DType dtype, std::string_view place = {}) {
  refuse<DTypeError>(op, "the operator {} does not apply to {}{}{}", to_string(op.reduce_op),
                     dtype.name(), place,
                     op.reduce_op == ReduceOp::Avg ? "; convert to a floating-point type" : "");
}

void check_tree(const Op& op) {
  if (op.tree == nullptr) refuse(op, "the call needs a tree");
  if (op.kind != OpKind::AllReduceTree) return;
  std::optional<DType> checked;
  for (const detail::Tree::Leaf& leaf : op.tree->leaves) {
    if (std::exchange(checked, leaf.dtype) == leaf.dtype) continue;
    if (kernels::can_reduce(leaf.dtype, op.reduce_op)) continue;
    refuse_operator(op, leaf.dtype, " at " + op.tree->describe()[leaf.node].path);
  }
}

void check_inbox(const Op& op) {
  if (op.inbox == nullptr) refuse(op, "the call needs an Inbox");
}

void check_rows(const Op& op, ConstBuffer part) {
  check_buffer(op, part);
  if (op.row == 0 || part.count % op.row != 0) {
    refuse(op, "{} elements are not a whole number of rows of {}", part.count, op.row);
  }
}

void check_parts(const Op& op, std::size_t size) {
  if (op.parts.size() != size) {
    refuse(op, "got {} parts, and needs one for each of {} ranks", op.parts.size(), size);
  }
  for (const ConstBuffer& part : op.parts) {
    check_rows(op, part);
    if (part.dtype != op.parts[0].dtype) {
      refuse<DTypeError>(op, "one part is {} and another is {}", op.parts[0].dtype.name(),
                         part.dtype.name());
    }
  }
}

/// What ranks must agree on. It fits in registers.
struct Extent {
  std::size_t count = 0;
  DType dtype;
};

Extent extent_of(const auto& buffer) { return {buffer.count, buffer.dtype}; }

[[gnu::always_inline]] inline Extent check_buffers(const Op& op, std::size_t size, bool is_root) {
  using enum OpKind;
  switch (op.kind) {
    case Barrier:
      return {};
    case Broadcast:
      check_buffer(op, op.output);
      if (is_root) check_pair(op, op.input, op.output, 1);
      return extent_of(op.output);
    case AllReduce:
    case Reduce:
      check_buffer(op, op.input);
      if (op.kind == AllReduce || is_root) check_pair(op, op.input, op.output, 1);
      return extent_of(op.input);
    case AllGather:
    case Gather:
      check_buffer(op, op.input);
      if (op.kind == AllGather || is_root) check_pair(op, op.output, op.input, size);
      return extent_of(op.input);
    case Scatter:
    case ReduceScatter:
      check_buffer(op, op.output);
      if (op.kind == ReduceScatter || is_root) check_pair(op, op.input, op.output, size);
      return extent_of(op.output);
    case AllToAll:
      check_pair(op, op.input, op.output, 1);
      check_divisible(op, size);
      return {op.input.count / size, op.input.dtype};
    case Scan:
    case ExclusiveScan:
      check_pair(op, op.input, op.output, 1);
      if (op.kind == ExclusiveScan && op.reduce_op == ReduceOp::Avg) {
        refuse(op, "an exclusive scan has no average, since no rank comes before the first");
      }
      return extent_of(op.input);
    case AllReduceTree:
    case BroadcastTree:
      check_tree(op);
      return {};
    case ScatterV:
      if (is_root) check_parts(op, size);
      if (is_root && op.parts[0].dtype != op.output.dtype) {
        refuse<DTypeError>(op, "the parts are {}, and the result is to be {}",
                           op.parts[0].dtype.name(), op.output.dtype.name());
      }
      return {op.row, op.output.dtype};
    case GatherV:
    case AllGatherV:
      check_rows(op, op.input);
      return {op.row, op.input.dtype};
    case AllToAllV:
      check_parts(op, size);
      return {op.row, op.parts[0].dtype};
    case BroadcastObject:
    case AllGatherObject:
    case GatherObject:
      check_buffer(op, op.input);
      return {};
    case LabelledScatterV:
      check_buffer(op, op.input);
      [[fallthrough]];
    case ScatterObject:
      if (is_root) check_parts(op, size);
      return {};
    case LabelledScatter:
      check_buffer(op, op.output);
      if (!is_root) return {};
      if (op.parts.size() != 1) refuse(op, "the source needs one label");
      check_buffer(op, op.parts[0]);
      check_buffer(op, op.input);
      check_divisible(op, size);
      if (op.output.data != nullptr) check_pair(op, op.input, op.output, size);
      return {};
    default:
      refuse(op, "this is not a collective");
  }
}

void check_call_timeout(const Op& op) {
  if (!(op.timeout.count() >= 0))
    refuse(op, "the timeout is {}; it must be 0 seconds or more", op.timeout.count());
}

constexpr bool is_one_of(OpKind kind, auto... kinds) { return ((kind == kinds) || ...); }

}  // namespace

void check_rank(std::string_view what, int rank, const Identity& group) {
  if (rank >= 0 && rank < group.size()) return;
  throw std::invalid_argument(fmt::format("{} is {}, but group \"{}\" has ranks 0 to {}", what,
                                          rank, group.id, group.size() - 1));
}

Gpu check_placement(const Op& op) {
  using enum OpKind;
  if (op.kind > AllToAllV && !is_one_of(op.kind, Send, Recv)) {
    refuse(op, "this call takes host memory only; copy the data there first");
  }
  if (op.staging != nullptr) refuse(op, "a Staging is for host memory only");
  const auto name = [](const Gpu& gpu) {
    return gpu.device < 0 ? "in host memory" : fmt::format("on cuda:{}", gpu.device);
  };
  std::optional<Gpu> place;
  const auto include = [&](const auto& buffer) {
    if (buffer.data == nullptr && buffer.gpu.device < 0) return;
    const Gpu first = place.value_or(buffer.gpu);
    if (first.device != buffer.gpu.device) {
      refuse(op, "one buffer is {} and another is {}", name(first), name(buffer.gpu));
    }
    if (first != buffer.gpu) refuse(op, "the buffers have different streams");
    place = first;
  };
  include(op.input);
  // An uneven call's output only describes its rows.
  if (!is_one_of(op.kind, AllGatherV, AllToAllV)) include(op.output);
  std::ranges::for_each(op.parts, include);
  return place.value();
}

Signature check_collective(const Op& op, const Identity& group) {
  using enum OpKind;
  const bool has_source =
      is_one_of(op.kind, Broadcast, Scatter, ScatterV, BroadcastObject, ScatterObject,
                LabelledScatter, LabelledScatterV, BroadcastTree);
  const bool rooted = has_source || is_one_of(op.kind, Reduce, Gather, GatherV, GatherObject);
  const bool reduces =
      is_one_of(op.kind, AllReduce, Reduce, ReduceScatter, Scan, ExclusiveScan, AllReduceTree);
  if (rooted) check_rank(has_source ? "src" : "dst", op.peer, group);
  const Extent agreed = check_buffers(op, group.size(), op.peer == group.rank);
  if (reduces && !kernels::can_reduce(op.input.dtype, op.reduce_op) && op.kind != AllReduceTree) {
    refuse_operator(op, op.input.dtype);
  }
  check_call_timeout(op);
  if (op.kind > AllToAll && op.kind < Scan) check_inbox(op);
  std::uint64_t shape = 0;
  if (needs_shape_check(op, group.size()))
    shape = check_shapes(op, group.size(), op.peer == group.rank);
  // Bit-fields that are set together become one store. Several would stall the load after them.
  const std::uint32_t root = rooted ? op.peer : 0;
  const auto kind = static_cast<std::uint32_t>(op.kind);
  const std::uint32_t reduce_op = reduces ? static_cast<std::uint32_t>(op.reduce_op) : 0;
  const std::uint64_t variant = op.variant;
  Signature signature;
  signature.count = agreed.count;
  signature.dtype = agreed.dtype;
  signature.root = root;
  signature.kind = kind;
  signature.op = reduce_op;
  signature.shape = shape;
  signature.variant = variant;
  return signature;
}

void check_message(const Op& op, const Identity& group) {
  using enum OpKind;
  check_call_timeout(op);
  if (is_one_of(op.kind, Send, SendObject)) {
    check_rank("dst", op.peer, group);
    if (op.input.shape.size() > 1) check_shape(op, op.input);
    return check_buffer(op, op.input);
  }
  if (!is_message(op.kind)) refuse(op, "this is not a send or a receive");
  if (op.peer != kAnySource) check_rank("src", op.peer, group);
  if (op.kind == Probe) return;
  if (op.kind != Recv) return check_inbox(op);
  if (op.output.shape.size() > 1) check_shape(op, op.output);
  check_buffer(op, op.output);
}

void check_exchange(const Op& send, const Op& receive, const Identity& group) {
  check_message(send, group);
  check_message(receive, group);
  if (!is_send(send) || is_send(receive)) {
    throw std::invalid_argument("sendrecv takes a send and then a receive");
  }
  if (is_on_gpu(send) && backends::overlap(bytes_of(send.input), bytes_of(receive.output))) {
    throw std::invalid_argument("sendrecv: on a GPU the buffers must not overlap; send a copy");
  }
}

}  // namespace rankwise::group
