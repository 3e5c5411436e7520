#pragma once

#include <cstddef>
#include <span>

#include "backends/interface/signature.h"
#include "rankwise/op.h"

namespace rankwise::backends {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

/// A valid collective, as a backend gets it. Input and output do not overlap, unless this rank's
/// own part is at the same address in both; in AllToAll they never do.
struct Collective {
  OpKind kind;                 ///< From Barrier to AllToAll.
  const Signature& signature;  ///< In a reduction it also gives the dtype and the operator.
  int root = 0;
  std::size_t bytes = 0;  ///< Of one rank's part; if they differ, of the longest on any rank.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  /// For parts that differ in length, these stand in for `input` and `output`.
  const ConstBytes* sends = nullptr;
  const Bytes* receives = nullptr;

  /// Whether a sender has a different part for each receiver.
  bool deals() const {
    return kind == OpKind::Scatter || kind == OpKind::ReduceScatter || kind == OpKind::AllToAll;
  }
  bool one_sender() const { return kind == OpKind::Broadcast || kind == OpKind::Scatter; }
  bool one_receiver() const { return kind == OpKind::Gather || kind == OpKind::Reduce; }
  bool is_sender(int rank) const { return !one_sender() || rank == root; }
  bool is_receiver(int rank) const { return !one_receiver() || rank == root; }
  ReduceOp op() const { return static_cast<ReduceOp>(signature.op); }

  /// What this rank, a sender, has for `rank`.
  ConstBytes to(int rank) const {
    const std::size_t index = deals() ? rank : 0;
    return sends != nullptr ? sends[index] : ConstBytes{input + index * bytes, bytes};
  }

  /// Where this rank, a receiver, puts the part from `rank`. Not for reductions.
  Bytes from(int rank) const {
    const std::size_t index = one_sender() ? 0 : rank;
    return receives != nullptr ? receives[index] : Bytes{output + index * bytes, bytes};
  }
};

}  // namespace rankwise::backends
