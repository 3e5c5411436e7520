#include "call.h"

#include <rankwise/error.h>

#include <string>
#include <utility>

#include "program_order.h"
#include "stacks.h"

namespace rankwise::python {
namespace {

using enum OpKind;

/// The fields of a Python Op. Looking up an interned name is several times faster.
struct Fields {
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  py::handle kind = intern("kind"), input = intern("input"), output = intern("output"),
             reduce_op = intern("reduce_op"), peer = intern("peer"), tag = intern("tag"),
             parts = intern("parts"), row = intern("row"), inbox = intern("inbox"),
             variant = intern("variant"), ordered = intern("ordered"), timeout = intern("timeout");
};

const Fields& fields() {
  static const Fields interned;
  return interned;
}

template <class Integer>
Integer integer(py::handle value, const char* name) {
  if (PyIndex_Check(value.ptr()) == 0) {
    throw py::type_error(std::string(name) + " must be an integer, not " +
                         Py_TYPE(value.ptr())->tp_name);
  }
  int overflow = 0;
  const long long wide = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (wide == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  if (overflow != 0 || !std::in_range<Integer>(wide)) {
    throw py::value_error(std::string(name) + " is " + std::string(py::str(value)) +
                          ", which is out of range");
  }
  return static_cast<Integer>(wide);
}

ReduceOp operator_named(py::handle name) {
  if (PyUnicode_Check(name.ptr()) == 0) {
    throw py::type_error("op must be a name such as \"sum\", not " + std::string(py::repr(name)));
  }
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
  if (text == nullptr) throw py::error_already_set();
  return parse_reduce_op({text, static_cast<std::size_t>(size)});
}

/// Reads the fields that say which ranks expect the call.
void read_address(py::handle from, Op& op) {
  op.kind = static_cast<OpKind>(integer<std::uint8_t>(from.attr(fields().kind), "kind"));
  op.peer = peer_of(op.kind, from.attr(fields().peer));
  if (op.kind >= Send) op.tag = integer<std::int64_t>(from.attr(fields().tag), "tag");
}

}  // namespace

py::handle any_source() {
  static py::handle value;  // The GIL guards it.
  if (!value)
    value = py::object(py::module_::import("rankwise._core.op").attr("ANY_SOURCE")).release();
  return value;
}

int peer_of(OpKind kind, py::handle peer) {
  const bool sends = kind == Send || kind == SendObject;
  const bool receives = kind >= Send && !sends;
  if (receives && peer.is(any_source())) return kAnySource;
  if (receives && peer.is_none()) {
    throw py::value_error(
        "src is None, which means no rank. To receive from any rank, give rankwise.ANY_SOURCE or "
        "leave src out. Where there is no neighbour, skip the receive, or use sendrecv, which "
        "does");
  }
  if (sends && peer.is_none()) {
    throw py::type_error(
        "dst must be an integer, not None. Where there is no neighbour, skip the send, or use "
        "sendrecv, which does");
  }
  const bool is_destination =
      sends || kind == Reduce || kind == Gather || kind == GatherV || kind == GatherObject;
  const int rank = integer<int>(peer, is_destination ? "dst" : "src");
  // Otherwise `rank - 1` on rank 0 would quietly mean any source.
  if (receives && rank < 0) {
    throw py::value_error("src is " + std::to_string(rank) +
                          "; give a rank, or rankwise.ANY_SOURCE");
  }
  return rank;
}

void refuse(const Group& group, std::string_view reason, const py::sequence& ops) {
  const bool is_collective =
      ops.empty() || ops[0].attr(fields().kind).cast<int>() < static_cast<int>(Send);
  std::vector<Op> messages;
  for (const py::object op : is_collective ? py::sequence(py::tuple()) : ops) {
    try {
      read_address(op, messages.emplace_back());
    } catch (const std::exception&) {
      messages.pop_back();  // No rank can be expecting it.
    }
  }
  await_earlier_calls();
  const WithoutGil released;
  is_collective ? group.refuse(reason) : group.refuse(messages, reason);
}

Call::Call(const Group& group, py::handle op, bool is_blocking) {
  const Fields& names = fields();
  read_address(op, op_);
  const bool scans = op_.kind == Scan || op_.kind == ExclusiveScan;
  if (op_.kind == AllReduce || op_.kind == Reduce || op_.kind == ReduceScatter || scans ||
      op_.kind == AllReduceTree) {
    op_.reduce_op = operator_named(op.attr(names.reduce_op));
    if (op.attr(names.inbox).ptr() == Py_True) op_.inbox = this;
  }
  // A blocking call is still on its caller's stack when a mismatch is found.
  if (!is_blocking && op_.kind < Send) op_.origin = (origin_ = current_user_line()).c_str();
  op_.variant = integer<std::uint8_t>(op.attr(names.variant), "variant");
  op_.ordered = op.attr(names.ordered).cast<bool>();
  op_.timeout = Seconds(op.attr(names.timeout).cast<double>());
  if (op_.kind == AllReduceTree || op_.kind == BroadcastTree) {
    const bool writes = op_.kind == AllReduceTree || op_.peer != group.rank();
    tree_ = std::make_unique<Tree>(op.attr(names.input), op.attr(names.inbox), writes, is_blocking);
    op_.tree = tree_.get();
    op_.staging = tree_->staging();
    return;
  }
  read_arrays(group, op.attr(names.input), op.attr(names.output));
  if (op_.kind > AllToAll && !scans && op_.kind != Send && op_.kind != Recv) read_uneven_parts(op);
}

void Call::read_arrays(const Group& group, py::handle input, py::handle output) {
  // In place, a broadcast's source is only read, and its other ranks are only written.
  const bool in_place = input.is(output);
  const bool is_source = op_.kind == Broadcast && op_.peer == group.rank();
  const bool reads = op_.kind != Broadcast || is_source;
  const bool writes = !(in_place && is_source);
  input_ = Operand(input, in_place && writes);
  if (!in_place) output_ = Operand(output, true);
  const Operand& result = in_place ? input_ : output_;
  op_.input = input_.buffer();
  op_.output = result.buffer();
  if (reads) to_pack_ = input_.copy();
  if (writes) to_unpack_ = result.copy();
  if (to_pack_ != nullptr || to_unpack_ != nullptr) op_.staging = this;
}

void Call::read_uneven_parts(py::handle op) {
  op_.inbox = this;
  op_.row = integer<std::size_t>(op.attr(fields().row), "row");
  const py::object parts = op.attr(fields().parts);
  for (const py::handle part : parts) {
    const Operand& operand = parts_.emplace_back(part, false);
    part_buffers_.push_back(operand.buffer());
    if (operand.copy() != nullptr) op_.staging = this;
  }
  op_.parts = part_buffers_;

  const py::object inbox = op.attr(fields().inbox);
  if (py::isinstance<py::list>(inbox)) {
    for (const py::handle output : inbox) {
      if (part_outputs_.emplace_back(output, true).copy() != nullptr) op_.staging = this;
    }
  } else if (!inbox.is_none()) {
    allocator_ = inbox;
  }
}

void Call::before() noexcept {
  if (to_pack_ != nullptr) to_pack_->pack();
  for (const Operand& part : parts_) {
    if (part.copy() != nullptr) part.copy()->pack();
  }
}

void Call::after() noexcept {
  if (to_unpack_ != nullptr) to_unpack_->unpack();
  for (const Operand& output : part_outputs_) {
    if (output.copy() != nullptr) output.copy()->unpack();
  }
}

void* Call::allocate(int index, std::size_t bytes) {
  if (!part_outputs_.empty()) {
    const Buffer& output = part_outputs_.at(index).buffer();
    if (output.bytes() == bytes) return output.data;
    throw MismatchError("whose output for it has " + std::to_string(output.bytes()));
  }
  if (allocator_) {
    const py::gil_scoped_acquire held;  // On a GPU, the library calls this on the caller's thread.
    return parts_.emplace_back(allocator_(bytes), true).buffer().data;
  }
  if (std::cmp_less_equal(received_.size(), index)) received_.resize(index + 1);
  received_[index] = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};
  return received_[index].data.get();
}

std::optional<std::size_t> Call::expected_bytes(int index) const {
  if (part_outputs_.empty()) return std::nullopt;
  return part_outputs_.at(index).buffer().bytes();
}

py::object Call::take_result(int sender) {
  if (op_.kind == Recv) return py::int_(sender);
  if (tree_) return tree_->result();
  if (op_.inbox == nullptr) return py::none();
  py::list parts;
  for (auto& [data, bytes] : received_) {
    const py::capsule owner(data.get(), [](void* gone) { delete[] static_cast<std::byte*>(gone); });
    parts.append(py::array_t<std::uint8_t>(static_cast<py::ssize_t>(bytes),
                                           reinterpret_cast<std::uint8_t*>(data.release()), owner));
  }
  return parts;
}

}  // namespace rankwise::python
