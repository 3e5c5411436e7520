#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "base/serialize.h"

namespace rankwise {

/// An error as a value, so that it can be kept, and sent to other ranks.
struct Failure {
  enum Kind : std::uint8_t { Other, Mismatch, PeerLost, Timeout, Aborted, Rendezvous, BadArgument };

  Kind kind = Other;
  std::string message;
  std::vector<int> ranks{};

  /// Describes the exception being handled.
  static Failure current();

  [[noreturn]] void raise() const;

  RANKWISE_FIELDS(kind, message, ranks)
};

/// Throws Error with `action` and the text of errno.
[[noreturn]] void throw_errno(std::string_view action);

}  // namespace rankwise
