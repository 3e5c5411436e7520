#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rankwise/buffer.h"
#include "rankwise/error.h"
#include "rankwise/runtime.h"

namespace rankwise {

namespace detail {
struct Tree;
}

/// As the source of a receive: whichever rank sends first.
inline constexpr int kAnySource = -1;

enum class OpKind : std::uint8_t {
  Barrier,
  Broadcast,
  AllReduce,
  Reduce,
  AllGather,
  Gather,
  Scatter,
  ReduceScatter,
  AllToAll,
  // The receivers of these learn the sizes from the senders, and need an Inbox.
  AllGatherV,
  AllToAllV,
  GatherV,
  /// Ranks other than the source describe the rows that they expect with an empty output.
  ScatterV,
  BroadcastObject,
  AllGatherObject,
  GatherObject,
  ScatterObject,
  /// A scatter that only the source needs to describe. It sends `parts[0]`, a label, to everyone's
  /// inbox as part 0. A rank without an output gets its share as part 1.
  LabelledScatter,
  /// A ScatterV that only the source needs to describe. Its input, a label, arrives as part 1.
  LabelledScatterV,
  // These need no Inbox.
  Scan,
  ExclusiveScan,
  AllReduceTree,
  BroadcastTree,
  // Point-to-point.
  Send,
  Recv,
  SendObject,
  RecvObject,
  /// A receive of any length into an Inbox. Its empty output gives the dtype.
  RecvV,
  Probe,
};

/// "all_reduce" and so on.
RANKWISE_API std::string_view to_string(OpKind kind);

/// A message that waits for its receive, as a probe finds it.
struct Message {
  int source = 0;
  std::size_t count = 0;  ///< Its elements, which for an object are bytes.
  DType dtype;
  bool is_object = false;
};

/// Provides the memory for results whose size the library learns during the call.
class RANKWISE_API Inbox {
 public:
  virtual ~Inbox() = default;

  /// Returns room for part `index`: the sender's rank, or 0 in a call with one sender.
  /// The room must stay where it is until the call has finished. This may run on a library thread.
  /// In a call on GPU buffers it runs on the caller's, and the room is memory of that GPU.
  /// In a collective on host memory, a MismatchError from it fails the group as a mismatch.
  virtual void* allocate(int index, std::size_t bytes) = 0;

  /// If this gives the size of every part, a call on GPU buffers does not wait to learn them, and a
  /// graph can capture it. Another size is then a mismatch.
  virtual std::optional<std::size_t> expected_bytes(int /*index*/) const { return std::nullopt; }
};

/// An Inbox that keeps each part in a container, such as a std::vector or std::string.
template <class Container>
class Parts final : public Inbox {
 public:
  void* allocate(int index, std::size_t bytes) override {
    constexpr std::size_t kElement = sizeof(typename Container::value_type);
    if (bytes % kElement != 0) {
      throw MismatchError("whose Inbox takes elements of " + std::to_string(kElement) + " bytes");
    }
    const auto at = static_cast<std::size_t>(index);
    if (parts_.size() <= at) parts_.resize(at + 1);
    parts_[at].resize(bytes / kElement);
    return parts_[at].data();
  }

  /// Hands the parts over, once the call has finished.
  std::vector<Container> take() {
    std::deque<Container> parts = std::exchange(parts_, {});
    return {std::move_iterator(parts.begin()), std::move_iterator(parts.end())};
  }

 private:
  std::deque<Container> parts_;  // It grows without moving a part, which may hold its bytes inline.
};

/// Lets data that is not contiguous pass through buffers that are, at the call's place in the
/// group's order. Both methods may run on a library thread, and an exception fails the call.
/// It is for host memory only.
class RANKWISE_API Staging {
 public:
  virtual ~Staging() = default;

  /// Fills the call's inputs.
  virtual void before() = 0;

  /// Takes the call's output. It runs only after success.
  virtual void after() = 0;
};

/// Describes one call, for Group::run or Group::start. It owns nothing: what it points to must
/// live until the call has finished. The methods of Group say what each call does.
struct Op {
  /// What a layer above the group does around a call. The group only compares these between ranks.
  enum Variant : std::uint8_t { Averaged = 1, Premultiplied = 2, Widened = 4, FromComplex = 8 };

  OpKind kind = OpKind::Barrier;
  ConstBuffer input{};
  Buffer output{};
  ReduceOp reduce_op = ReduceOp::Sum;
  int peer = 0;  ///< The root of a collective, or the other end of a message.
  std::int64_t tag = 0;
  std::span<const ConstBuffer> parts{};  ///< One input per destination.
  std::size_t row = 1;                   ///< Uneven parts are whole rows of this many elements.
  /// It is optional for the sum or product of one int64 or bool in host memory. It then gets every
  /// rank's value as part 0, so that the caller can compute a result that does not overflow.
  Inbox* inbox = nullptr;
  Staging* staging = nullptr;
  const detail::Tree* tree = nullptr;  ///< The arrays of a call on a tree, which Python makes.
  std::uint8_t variant = 0;            ///< Any of the Variant flags.
  /// Whether the caller sees to it that its threads make their collectives in the same order on all
  /// ranks. Otherwise the group fails if two threads wait for collectives of their own at once.
  bool ordered = false;
  /// Limits each wait of this call in place of the group's timeout, unless it is 0.
  Seconds timeout{};
  /// Where the program makes the call, such as "train.cpp:12". For a started collective, the
  /// error of a mismatch shows it. It is read only as the call starts.
  const char* origin = nullptr;

  static Op barrier() { return {}; }
  static Op broadcast(Buffer x, int src = 0) {
    return {.kind = OpKind::Broadcast, .input = x, .output = x, .peer = src};
  }
  static Op all_reduce(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum) {
    return {.kind = OpKind::AllReduce, .input = x, .output = out, .reduce_op = op};
  }
  static Op all_reduce(Buffer x, ReduceOp op = ReduceOp::Sum) { return all_reduce(x, x, op); }
  static Op reduce(ConstBuffer x, Buffer out, int dst = 0, ReduceOp op = ReduceOp::Sum) {
    return {.kind = OpKind::Reduce, .input = x, .output = out, .reduce_op = op, .peer = dst};
  }
  static Op all_gather(ConstBuffer x, Buffer out) {
    return {.kind = OpKind::AllGather, .input = x, .output = out};
  }
  static Op gather(ConstBuffer x, Buffer out, int dst = 0) {
    return {.kind = OpKind::Gather, .input = x, .output = out, .peer = dst};
  }
  static Op scatter(ConstBuffer x, Buffer out, int src = 0) {
    return {.kind = OpKind::Scatter, .input = x, .output = out, .peer = src};
  }
  static Op reduce_scatter(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum) {
    return {.kind = OpKind::ReduceScatter, .input = x, .output = out, .reduce_op = op};
  }
  static Op all_to_all(ConstBuffer x, Buffer out) {
    return {.kind = OpKind::AllToAll, .input = x, .output = out};
  }
  static Op all_gather_v(ConstBuffer x, Inbox& inbox) {
    return {.kind = OpKind::AllGatherV, .input = x, .inbox = &inbox};
  }
  static Op all_to_all_v(std::span<const ConstBuffer> parts, Inbox& inbox) {
    return {.kind = OpKind::AllToAllV, .parts = parts, .inbox = &inbox};
  }
  static Op gather_v(ConstBuffer x, Inbox& inbox, int dst = 0) {
    return {.kind = OpKind::GatherV, .input = x, .peer = dst, .inbox = &inbox};
  }
  static Op scatter_v(std::span<const ConstBuffer> parts, DType dtype, Inbox& inbox, int src = 0) {
    const Buffer rows(nullptr, 0, dtype);
    return {.kind = OpKind::ScatterV, .output = rows, .peer = src, .parts = parts, .inbox = &inbox};
  }
  static Op scan(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum, bool exclusive = false) {
    const OpKind kind = exclusive ? OpKind::ExclusiveScan : OpKind::Scan;
    return {.kind = kind, .input = x, .output = out, .reduce_op = op};
  }
  static Op send(ConstBuffer x, int dst, std::int64_t tag = 0) {
    return {.kind = OpKind::Send, .input = x, .peer = dst, .tag = tag};
  }
  static Op recv(Buffer x, int src = kAnySource, std::int64_t tag = 0) {
    return {.kind = OpKind::Recv, .output = x, .peer = src, .tag = tag};
  }
  static Op recv_v(DType dtype, Inbox& inbox, int src = kAnySource, std::int64_t tag = 0) {
    const Buffer elements(nullptr, 0, dtype);
    return {.kind = OpKind::RecvV, .output = elements, .peer = src, .tag = tag, .inbox = &inbox};
  }
};

}  // namespace rankwise
