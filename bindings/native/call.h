#pragma once

#include <rankwise/group.h>

#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "operand.h"

namespace rankwise::python {

/// Flags that Python adds to a call's kind. The Op's variant lies just above the kind.
inline constexpr int kVariantShift = 8;
inline constexpr int kOrdered = 1 << 12;
inline constexpr int kWithTerms = 1 << 13;  ///< A reduction gets an inbox.

/// The kind, the peer and the tag of a send or a receive.
using Addressing = std::tuple<int, py::handle, py::handle>;

/// Tells the group that this rank could not make those messages, or a collective if there are none.
/// Nothing happens if a peer or a tag is not valid.
void refuse(const Group& group, std::string_view reason, const std::vector<Addressing>& messages);

/// An Op with everything that it points to. Only the library's use of it goes without the GIL.
class Call final : Staging, Inbox {
 public:
  /// `arguments` are kind, input, output, op, peer, tag, parts, row and allocator; all but the
  /// first optional. The allocator turns a number of bytes into a GpuMemory, for an uneven call on
  /// a GPU. On the host it may be a list with an array to fill from each rank. To work in place,
  /// pass one array as both input and output. If it throws, the call counts as refused, unless it
  /// is one of a batch.
  Call(const Group& group, std::span<PyObject* const> arguments, bool in_batch = false);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() override = default;

  static Addressing addressing_of(std::span<PyObject* const> arguments);

  const Op& op() const { return op_; }

  /// Once, after success: a receive's sender, the inbox as a list of uint8 arrays, or None.
  py::object take_result(int sender);

 private:
  enum Place { kKind, kInput, kOutput, kOp, kPeer, kTag, kParts, kRow, kAllocator };

  struct Received {
    std::unique_ptr<std::byte[]> data;
    std::size_t bytes = 0;
  };

  void read(const Group& group, std::span<PyObject* const> arguments);
  void add_parts(py::handle parts);
  void add_rooms(py::handle rooms);

  void before() noexcept override;
  void after() noexcept override;
  void* allocate(int index, std::size_t bytes) override;

  Op op_;
  Operand input_;
  Operand output_;  ///< Empty if the call works in place.
  const StridedCopy* to_pack_ = nullptr;
  const StridedCopy* to_unpack_ = nullptr;
  std::vector<Operand> parts_;
  std::vector<ConstBuffer> part_buffers_;
  std::vector<Operand> rooms_;
  std::vector<Received> received_;
  py::object allocator_;
};

}  // namespace rankwise::python
