#pragma once

#include <rankwise/group.h>

#include <memory>
#include <vector>

#include "operand.h"
#include "tree.h"

namespace rankwise::python {

/// Tells the group that this rank cannot make the calls that the Python Ops describe: one
/// collective, or any number of messages. No Op at all also stands for a collective. Nothing
/// happens if a message's peer or tag is not valid, since no rank can be expecting it.
void refuse(const Group& group, std::string_view reason, const py::sequence& ops);

/// rankwise.ANY_SOURCE
py::handle any_source();

/// Reads the `src` or `dst` of a call of that kind.
int peer_of(OpKind kind, py::handle peer);

/// A C++ Op that was read from a Python Op (see _core/op.py), with everything that it points to.
/// The library may use it without the GIL, but making and destroying it need the GIL.
class Call final : Staging, Inbox {
 public:
  Call(const Group& group, py::handle op, bool is_blocking);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() override = default;

  const Op& op() const { return op_; }

  /// Returns a receive's sender, the parts that arrived as a list of uint8 arrays, a tree, or
  /// None. It may be called once, after the call has succeeded.
  py::object take_result(int sender);

 private:
  struct Received {
    std::unique_ptr<std::byte[]> data;
    std::size_t bytes = 0;
  };

  void read_arrays(const Group& group, py::handle input, py::handle output);
  void read_uneven_parts(py::handle op);

  void before() noexcept override;
  void after() noexcept override;
  void* allocate(int index, std::size_t bytes) override;
  std::optional<std::size_t> expected_bytes(int index) const override;

  Op op_;
  Operand input_;
  Operand output_;  ///< Empty if the call works in place.
  const StridedCopy* to_pack_ = nullptr;
  const StridedCopy* to_unpack_ = nullptr;
  std::vector<Operand> parts_;
  std::vector<ConstBuffer> part_buffers_;
  std::vector<Operand> part_outputs_;
  std::vector<Received> received_;
  py::object allocator_;
  std::string origin_;
  std::unique_ptr<Tree> tree_;
};

}  // namespace rankwise::python
