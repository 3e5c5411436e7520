#include "plain_call.h"

#include <climits>

#include "call.h"
#include "groups.h"
#include "plain_array.h"
#include "plain_tensor.h"
#include "program_order.h"

namespace rankwise::python {
namespace {

// Each of these returns false for an argument that only the Python body can judge, and leaves the
// Op's default in place of a missing one.

template <class Integer>
bool read_natural(PyObject* value, Integer& number) {
  if (value == nullptr) return true;
  if (!PyLong_CheckExact(value)) return false;
  int overflow = 0;
  const long wide = PyLong_AsLongAndOverflow(value, &overflow);
  number = static_cast<Integer>(wide);
  return wide >= 0 && wide <= INT_MAX;
}

bool read_source(PyObject* value, int& peer) {
  peer = kAnySource;
  return read_natural(value, peer) || value == any_source().ptr();
}

bool read_operator(PyObject* value, ReduceOp& op) {
  if (value == nullptr) return true;
  if (!PyUnicode_CheckExact(value) || !PyUnicode_IS_COMPACT_ASCII(value)) return false;
  try {
    op = parse_reduce_op({static_cast<const char*>(PyUnicode_DATA(value)),
                          static_cast<std::size_t>(PyUnicode_GET_LENGTH(value))});
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

/// Holds what a call's torch tensors need.
struct Tensors {
  PlainTensor input;
  PlainTensor output;
};

template <class Void>
bool read_plain(PyObject* value, bool written, BasicBuffer<Void>& buffer, PlainTensor& tensor) {
  if (read_plain_array(value, written, buffer)) return true;
  if (!tensor.read(value)) return false;
  buffer = tensor.buffer();
  return true;
}

/// Fills in `op`, and sets the argument `kOut` to the array that takes a collective's result.
bool read_op(Arguments& arguments, Op& op, Tensors& tensors) {
  using enum OpKind;
  PyObject* x = arguments[kX];
  if (arguments[kAsync] != nullptr && arguments[kAsync] != Py_False) return false;
  if (op.kind == Barrier) return true;
  if (!read_natural(arguments[kTag], op.tag)) return false;
  if (op.kind == Send) {
    return arguments[kDst] != nullptr && read_natural(arguments[kDst], op.peer) &&
           read_plain(x, false, op.input, tensors.input);
  }
  if (op.kind == Recv) {
    return read_source(arguments[kSrc], op.peer) && read_plain(x, true, op.output, tensors.output);
  }
  const bool in_place = arguments[kOut] == nullptr || arguments[kOut] == Py_None;
  if (in_place ? op.kind != Broadcast && op.kind != AllReduce : op.kind == Broadcast) return false;
  if (in_place) arguments[kOut] = x;
  if (!read_natural(arguments[kSrc], op.peer) || !read_operator(arguments[kOp], op.reduce_op) ||
      !read_plain(arguments[kOut], true, op.output, tensors.output)) {
    return false;
  }
  if (in_place) op.input = op.output;
  return in_place || read_plain(x, false, op.input, tensors.input);
}

/// As run_if_plain, for an all_reduce or a broadcast of a tree.
[[gnu::noinline]] PyObject* run_on_tree_if_plain(OpKind kind, const Arguments& arguments) {
  PyObject* const x = arguments[kX];
  const GroupBase* const base = as_group(arguments[kSelf]);
  Op op;
  op.kind = kind == OpKind::AllReduce ? OpKind::AllReduceTree : OpKind::BroadcastTree;
  if (x == nullptr || !(PyDict_Check(x) || PyList_Check(x) || PyTuple_Check(x)) ||
      base == nullptr || base->group == nullptr || !read_natural(arguments[kSrc], op.peer) ||
      !read_operator(arguments[kOp], op.reduce_op)) {
    return nullptr;
  }
  const auto handle = py::reinterpret_borrow<py::object>(base->handle);
  const Group& group = *base->group;
  std::optional<Tree> tree;
  try {
    tree.emplace(x, py::handle(), kind == OpKind::AllReduce || op.peer != group.rank(), true);
  } catch (const std::exception&) {
    return nullptr;  // The method's body meets the same error, and tells the other ranks.
  }
  if (!tree->is_complete()) return nullptr;
  op.tree = &*tree;
  without_gil([&] { return group.run(op); });
  return Py_NewRef(x);
}

}  // namespace

PyObject* run_if_plain(OpKind kind, Arguments& arguments) {
  await_earlier_calls();
  Op op;  // With braces, GCC would first clear it with a slow string instruction.
  op.kind = kind;
  Tensors tensors;
  const bool has_out = arguments[kOut] != nullptr;
  if (!read_op(arguments, op, tensors)) {
    const bool takes_trees = kind == OpKind::AllReduce || kind == OpKind::Broadcast;
    const bool is_simple = !has_out && arguments[kAsync] == nullptr;
    return takes_trees && is_simple ? run_on_tree_if_plain(kind, arguments) : nullptr;
  }
  const GroupBase* base = as_group(arguments[kSelf]);
  if (base == nullptr || base->group == nullptr) return nullptr;
  // Another thread may give the Group a new handle meanwhile.
  const auto handle = py::reinterpret_borrow<py::object>(base->handle);
  const Group& group = *base->group;
  if (kind != OpKind::Broadcast || op.peer != group.rank()) tensors.output.mark_written();
  const int sender = without_gil([&] { return group.run(op); });
  if (kind == OpKind::Recv) return PyLong_FromLong(sender);
  return Py_NewRef(arguments[kOut] != nullptr ? arguments[kOut] : Py_None);
}

PyObject* sendrecv_if_plain(OpKind /*kind*/, Arguments& arguments) {
  await_earlier_calls();
  Op send;
  Op receive;
  send.kind = OpKind::Send;
  receive.kind = OpKind::Recv;
  Tensors tensors;
  const bool is_plain = arguments[kSrc] != nullptr && read_op(arguments, send, tensors) &&
                        read_source(arguments[kSrc], receive.peer) &&
                        read_plain(arguments[kOut], true, receive.output, tensors.output);
  const GroupBase* base = is_plain ? as_group(arguments[kSelf]) : nullptr;
  if (base == nullptr || base->group == nullptr) return nullptr;
  const auto handle = py::reinterpret_borrow<py::object>(base->handle);
  const Group& group = *base->group;
  receive.tag = send.tag;
  tensors.output.mark_written();
  return PyLong_FromLong(without_gil([&] { return group.sendrecv(&send, &receive); }));
}

}  // namespace rankwise::python
