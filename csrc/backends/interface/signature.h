#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include "base/wire.h"
#include "rankwise/op.h"

namespace rankwise::backends {

/// What ranks compare before they use a collective's payload.
struct Signature {
  /// Collective calls that are no OpKind.
  static constexpr std::uint8_t kSetUp = 61;
  static constexpr std::uint8_t kSplit = 62;
  static constexpr std::uint8_t kNewGroup = 63;

  std::uint64_t count = 0;  ///< Elements in one rank's part; for uneven calls, in one row.
  DType dtype;
  std::uint32_t sequence = 0;  ///< The call's number in its group, from 1. It may wrap.
  std::uint32_t root : 20 = 0;
  std::uint32_t kind : 6 = 0;
  std::uint32_t op : 5 = 0;
  std::uint32_t gpu : 1 = 0;  ///< Whether the payload passes from GPU to GPU.

  /// "all_reduce(float32[1024], sum)"
  std::string describe() const;

  void write(Writer& out) const;
  static Signature read(Reader& in);

  friend bool operator==(const Signature& a, const Signature& b) {
    return std::memcmp(&a, &b, sizeof a) == 0;
  }
};

static_assert(sizeof(Signature) == 24 && std::has_unique_object_representations_v<Signature>);

}  // namespace rankwise::backends
