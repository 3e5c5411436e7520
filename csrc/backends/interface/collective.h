#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <span>

#include "backends/interface/signature.h"
#include "kernels/copy.h"
#include "kernels/reduce.h"
#include "rankwise/op.h"

namespace rankwise::backends {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

using kernels::Arithmetic;

/// The bytes from `at` to `at + size`, or as many of them as the part has.
template <class Span>
Span window(Span part, std::size_t at, std::size_t size) {
  return at < part.size() ? part.subspan(at, std::min(size, part.size() - at)) : Span{};
}

inline ConstBytes bytes_of(const ConstBuffer& buffer) {
  return {static_cast<const std::byte*>(buffer.data), buffer.bytes()};
}

inline bool overlap(ConstBytes a, ConstBytes b) {
  const std::less<> before;
  return !a.empty() && !b.empty() && before(a.data(), b.data() + b.size()) &&
         before(b.data(), a.data() + a.size());
}

/// A valid collective, as a backend gets it. Input and output do not overlap, unless this rank's
/// own part is at the same address in both; in AllToAll they never do.
struct Collective {
  OpKind kind;  ///< It is one of Barrier to AllToAll.
  const Signature& signature;
  int root = 0;
  std::size_t bytes = 0;  ///< The size of one rank's part, or of the longest if they differ.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  /// For parts that differ in length, these stand in for `input` and `output`. Of the reductions,
  /// only ReduceScatter has such parts, equal on all ranks. A receiver may take less than all of
  /// a Broadcast that stays inside a host.
  const ConstBytes* sends = nullptr;
  const Bytes* receives = nullptr;
  Arithmetic arithmetic{};

  /// Describes a valid Op from Barrier to AllToAll, on `size` ranks.
  static Collective of(const Op& op, const Signature& signature, int size) {
    return {.kind = op.kind,
            .signature = signature,
            .root = static_cast<int>(signature.root),
            .bytes = op.kind == OpKind::Barrier ? 0 : signature.count * signature.dtype.size(),
            .input = static_cast<const std::byte*>(op.input.data),
            .output = static_cast<std::byte*>(op.output.data),
            .arithmetic = {signature.dtype, op.reduce_op, size}};
  }

  /// Whether a sender has a different part for each receiver.
  bool has_part_per_receiver() const {
    return kind == OpKind::Scatter || kind == OpKind::ReduceScatter || kind == OpKind::AllToAll;
  }
  bool one_sender() const { return kind == OpKind::Broadcast || kind == OpKind::Scatter; }
  bool one_receiver() const { return kind == OpKind::Gather || kind == OpKind::Reduce; }
  bool is_sender(int rank) const { return !one_sender() || rank == root; }
  bool is_receiver(int rank) const { return !one_receiver() || rank == root; }
  bool passes(int sender, int receiver) const { return is_sender(sender) && is_receiver(receiver); }
  bool reduces() const {
    return kind == OpKind::AllReduce || kind == OpKind::Reduce || kind == OpKind::ReduceScatter;
  }

  /// The part that this rank sends to `rank`.
  ConstBytes to(int rank) const {
    const std::size_t index = has_part_per_receiver() ? rank : 0;
    return sends != nullptr ? sends[index] : ConstBytes{input + index * bytes, bytes};
  }

  /// Where this rank puts the part from `rank`, in a call that does not reduce.
  Bytes from(int rank) const {
    const std::size_t index = one_sender() ? 0 : rank;
    return receives != nullptr ? receives[index] : Bytes{output + index * bytes, bytes};
  }

  std::size_t input_bytes(int size) const { return has_part_per_receiver() ? bytes * size : bytes; }

  /// How to write the output. Streaming does not pay if its lines have just been read as the input.
  kernels::WriteMode write_mode(int size) const {
    if (reduces() && output == input) return kernels::WriteMode::Cached;
    const std::size_t touched = reduces()                 ? input_bytes(size) + bytes
                                : one_sender()            ? bytes
                                : has_part_per_receiver() ? 2 * size * bytes
                                                          : (size + 1) * bytes;
    return kernels::write_mode_for(touched, size);
  }

  /// Whether the input and the output overlap in a way that backends do not allow. The parts must
  /// be even.
  bool overlaps_badly(int rank, int size) const {
    using enum OpKind;
    if (bytes == 0 || !passes(rank, rank)) return false;
    const bool collects = kind == AllGather || kind == Gather || kind == AllToAll;
    const std::byte* output_end = output + (collects ? bytes * size : bytes);
    const std::less<> before;
    if (!before(input, output_end) || !before(output, input + input_bytes(size))) return false;
    return kind == AllToAll || to(rank).data() != (collects ? from(rank).data() : output);
  }
};

}  // namespace rankwise::backends
