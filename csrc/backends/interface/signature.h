#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>

#include "backends/interface/shape.h"
#include "base/serialize.h"
#include "rankwise/op.h"

namespace rankwise::backends {

/// What ranks compare before they use a collective's payload.
struct Signature {
  using Words = std::array<std::uint64_t, 4>;

  /// These are the kinds of collective call that have no OpKind.
  static constexpr std::uint8_t kEmpty = 58;
  static constexpr std::uint8_t kRefused = 59;
  static constexpr std::uint8_t kGrow = 60;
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
  std::uint64_t shape : kShapeBits = 0;
  std::uint64_t variant : 4 = 0;

  /// Returns whether two calls are compatible, which means equal except that one array may be flat.
  /// If they are, this signature takes on the other's shape, so that it stands for both.
  bool merge(const Signature& other);

  /// Returns a text such as "all_reduce(float32[1024], sum)".
  std::string describe() const;

  void write(Writer& out) const;
  static Signature read(Reader& in);

  friend bool operator==(const Signature& a, const Signature& b) {
    return std::memcmp(&a, &b, sizeof a) == 0;
  }
};

static_assert(sizeof(Signature) == sizeof(Signature::Words) &&
              std::has_unique_object_representations_v<Signature>);

/// The comparison that decides whether the ranks made the same call.
bool are_compatible(std::span<const Signature> calls);

}  // namespace rankwise::backends
