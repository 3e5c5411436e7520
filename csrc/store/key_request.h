#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/serialize.h"
#include "rankwise/store.h"

namespace rankwise::store {

/// One call on a Store. The reply is a list of strings.
struct KeyRequest {
  enum Verb : std::uint8_t { Set, Get, Wait, Add, CompareSet, Check, Delete, Count };

  Verb verb = Count;
  std::vector<std::string> keys{};
  std::vector<std::string_view> values{};  ///< After decoding, these point into the frame.

  bool waits() const { return verb == Get || verb == Wait; }
  bool changes() const {
    return verb == Set || verb == Add || verb == CompareSet || verb == Delete;
  }

  /// Throws std::invalid_argument if it is malformed or past a limit.
  void validate() const;

  RANKWISE_FIELDS(verb, keys, values)
};

/// What a string adds to a call, as Store::kMaxCallBytes counts it.
inline std::size_t call_bytes(std::string_view text) { return text.size() + 8; }

/// Throws std::invalid_argument if `bytes` is over Store::kMaxCallBytes.
void check_call_size(std::size_t bytes);

}  // namespace rankwise::store
