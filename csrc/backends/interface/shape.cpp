#include "backends/interface/shape.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <deque>

#include "base/serialize.h"
#include "base/text.h"

namespace rankwise::backends {
namespace {

// A code is a 1 followed by each dimension: its bits below the highest, and then how many those
// are. A shape that is too long for that gets a checksum instead, marked by the code's highest bit.
constexpr int kLengthBits = 5;
constexpr std::uint64_t kChecksum = std::uint64_t{1} << (kShapeBits - 1);

std::uint64_t checksum_of(Dimensions dimensions) {
  Writer longer;
  for (const std::int64_t dimension : dimensions) {
    if (dimension > 1) longer.put(dimension);
  }
  return kChecksum | fingerprint(longer.take()) % kChecksum;
}

}  // namespace

std::uint64_t encode_dimensions(Dimensions dimensions) {
  std::uint64_t code = 1;
  int longer = 0;
  int bits = 1;
  for (const std::int64_t dimension : dimensions) {
    if (dimension < 1) return 0;
    if (dimension == 1) continue;
    const auto value = static_cast<std::uint64_t>(dimension);
    const int length = 63 - std::countl_zero(value);
    code = (code << length | (value - std::bit_floor(value))) << kLengthBits | length;
    bits += length < (1 << kLengthBits) ? length + kLengthBits : kShapeBits;
    ++longer;
  }
  if (longer < 2) return 0;
  return bits < kShapeBits ? code : checksum_of(dimensions);
}

std::string describe_shape(std::uint64_t code, int skipped) {
  if (code == 0) return {};
  if (code >= kChecksum) return fmt::format(" of a shape with checksum {:x}", code - kChecksum);
  std::deque<std::uint64_t> dimensions;
  while (code > 1) {
    const std::uint64_t length = code % (1 << kLengthBits);
    const std::uint64_t highest = std::uint64_t{1} << length;
    code >>= kLengthBits;
    dimensions.push_front(highest + code % highest);
    code >>= length;
  }
  dimensions.erase(dimensions.begin(), dimensions.begin() + skipped);
  return fmt::format(" of shape ({}{})", fmt::join(dimensions, ", "),
                     dimensions.size() == 1 ? "," : "");
}

}  // namespace rankwise::backends
