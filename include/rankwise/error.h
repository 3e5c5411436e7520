#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "rankwise/export.h"

namespace rankwise {

/// A failure of communication. A bad argument is a std::invalid_argument instead: it is thrown
/// before any data is sent, and the group stays usable if all ranks refuse the call.
class RANKWISE_API Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), ranks_(std::move(ranks)) {}

  /// The ranks at fault, ascending. They are global ranks, also when a subgroup failed.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

/// Ranks made different calls, or only some refused one. No output in host memory was touched.
class RANKWISE_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank or the store died, or a rank left while others still needed it.
class RANKWISE_API PeerLostError : public Error {
 public:
  using Error::Error;
};

class RANKWISE_API TimeoutError : public Error {
 public:
  using Error::Error;
};

/// A rank called abort(), was interrupted, or closed the group with work in flight.
class RANKWISE_API AbortedError : public Error {
 public:
  using Error::Error;
};

/// A group could not be formed, or a store could not be opened.
class RANKWISE_API RendezvousError : public Error {
 public:
  using Error::Error;
};

/// A bad argument whose fault is its element type, such as a bitwise operator on floats.
class RANKWISE_API DTypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace rankwise
