#include "call.h"

#include <rankwise/error.h>

#include <string>
#include <utility>

namespace rankwise::python {
namespace {

using enum OpKind;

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

int peer_of(OpKind kind, py::handle peer) {
  const bool receives = kind == Recv || kind == RecvObject;
  if (receives && peer.is_none()) return kAnySource;
  const bool is_destination = kind == Reduce || kind == Gather || kind == GatherObject ||
                              kind == Send || kind == SendObject;
  const int rank = integer<int>(peer, is_destination ? "dst" : "src");
  // Otherwise `rank - 1` on rank 0 would quietly mean any source.
  if (receives && rank < 0) {
    throw py::value_error("src is " + std::to_string(rank) + "; give a rank, or None for any");
  }
  return rank;
}

}  // namespace

void refuse(const Group& group, std::string_view reason, const std::vector<Addressing>& messages) {
  std::vector<Op> ops;
  try {
    for (const auto& [number, peer, tag] : messages) {
      const auto kind = static_cast<OpKind>(number);
      ops.push_back(
          {.kind = kind, .peer = peer_of(kind, peer), .tag = integer<std::int64_t>(tag, "tag")});
    }
  } catch (const std::exception&) {
    return;
  }
  const WithoutGil released;
  ops.empty() ? group.refuse(reason) : group.refuse(ops, reason);
}

Addressing Call::addressing_of(std::span<PyObject* const> arguments) {
  const auto given = [&](std::size_t place) {
    return place < arguments.size() ? arguments[place] : Py_None;
  };
  return {integer<std::uint16_t>(given(kKind), "kind") % (1 << kVariantShift), given(kPeer),
          given(kTag)};
}

Call::Call(const Group& group, std::span<PyObject* const> arguments, bool in_batch) {
  try {
    read(group, arguments);
  } catch (const std::exception& error) {
    if (op_.kind < Send) refuse(group, error.what(), {});
    if (op_.kind >= Send && !in_batch) refuse(group, error.what(), {addressing_of(arguments)});
    throw;
  }
}

void Call::read(const Group& group, std::span<PyObject* const> arguments) {
  const auto given = [&](std::size_t place) { return place < arguments.size(); };
  if (!given(kKind)) throw py::type_error("a call needs a kind");
  const int kind = integer<std::uint16_t>(arguments[kKind], "kind");
  op_.kind = static_cast<OpKind>(kind % (1 << kVariantShift));
  op_.variant = static_cast<std::uint8_t>(kind % kOrdered >> kVariantShift);
  op_.ordered = (kind & kOrdered) != 0;
  if ((kind & kWithTerms) != 0) op_.inbox = this;
  if (!given(kOutput)) return;

  if (op_.kind == AllReduce || op_.kind == Reduce || op_.kind == ReduceScatter) {
    if (given(kOp)) op_.reduce_op = operator_named(arguments[kOp]);
  }
  if (given(kPeer)) op_.peer = peer_of(op_.kind, arguments[kPeer]);
  if (given(kTag)) op_.tag = integer<std::int64_t>(arguments[kTag], "tag");
  if (given(kRow)) op_.row = integer<std::size_t>(arguments[kRow], "row");
  if (given(kAllocator) && PyList_Check(arguments[kAllocator])) {
    add_rooms(arguments[kAllocator]);
  } else if (given(kAllocator)) {
    allocator_ = py::reinterpret_borrow<py::object>(arguments[kAllocator]);
  }
  if (op_.kind > AllToAll && op_.kind != Send && op_.kind != Recv) op_.inbox = this;

  // In place, a broadcast's source is only read, and its other ranks are only written.
  const bool in_place = arguments[kInput] == arguments[kOutput];
  const bool is_source = op_.kind == Broadcast && op_.peer == group.rank();
  const bool reads = op_.kind != Broadcast || is_source;
  const bool writes = !(in_place && is_source);
  input_ = Operand(arguments[kInput], in_place && writes);
  if (!in_place) output_ = Operand(arguments[kOutput], true);
  const Operand& output = in_place ? input_ : output_;
  op_.input = input_.buffer();
  op_.output = output.buffer();
  if (reads) to_pack_ = input_.copy();
  if (writes) to_unpack_ = output.copy();
  if (to_pack_ != nullptr || to_unpack_ != nullptr) op_.staging = this;
  if (given(kParts)) add_parts(arguments[kParts]);
}

void Call::add_parts(py::handle parts) {
  for (const py::handle part : parts) {
    const Operand& operand = parts_.emplace_back(part, false);
    part_buffers_.push_back(operand.buffer());
    if (operand.copy() != nullptr) op_.staging = this;
  }
  op_.parts = part_buffers_;
}

void Call::add_rooms(py::handle rooms) {
  for (const py::handle room : rooms) {
    if (rooms_.emplace_back(room, true).copy() != nullptr) op_.staging = this;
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
  for (const Operand& room : rooms_) {
    if (room.copy() != nullptr) room.copy()->unpack();
  }
}

void* Call::allocate(int index, std::size_t bytes) {
  if (!rooms_.empty()) {
    const Buffer& room = rooms_.at(index).buffer();
    if (room.bytes() == bytes) return room.data;
    throw MismatchError("whose output for it has " + std::to_string(room.bytes()));
  }
  if (allocator_) {
    const py::gil_scoped_acquire held;  // This is the caller's thread.
    return parts_.emplace_back(allocator_(bytes), true).buffer().data;
  }
  if (std::cmp_less_equal(received_.size(), index)) received_.resize(index + 1);
  received_[index] = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};
  return received_[index].data.get();
}

py::object Call::take_result(int sender) {
  if (op_.kind == Recv) return py::int_(sender);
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
