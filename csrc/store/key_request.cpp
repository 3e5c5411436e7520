#include "store/key_request.h"

#include <fmt/format.h>

#include <stdexcept>

namespace rankwise::store {

void check_call_size(std::size_t bytes) {
  if (bytes <= Store::kMaxCallBytes) return;
  throw std::invalid_argument(
      fmt::format("one store call would carry {} bytes; the limit is 256 MiB ({} bytes)", bytes,
                  Store::kMaxCallBytes));
}

void KeyRequest::validate() const {
  const bool single = verb == Add || verb == CompareSet || verb == Delete;
  const std::size_t wanted = verb == Set          ? keys.size()
                             : verb == Add        ? 1
                             : verb == CompareSet ? 2
                                                  : 0;
  if (verb > Count || values.size() != wanted || (single && keys.size() != 1)) {
    throw std::invalid_argument(
        fmt::format("the store call has {} keys and {} values", keys.size(), values.size()));
  }
  std::size_t total = 0;
  for (const std::string& key : keys) {
    if (key.size() > Store::kMaxKeyBytes) {
      throw std::invalid_argument(
          fmt::format("a store key has {} bytes; the limit is 8 KiB ({} bytes), prefixes included",
                      key.size(), Store::kMaxKeyBytes));
    }
    total += call_bytes(key);
  }
  for (const std::string_view value : values) {
    if (value.size() > Store::kMaxValueBytes) {
      throw std::invalid_argument(
          fmt::format("a store value has {} bytes; the limit is 64 MiB ({} bytes)", value.size(),
                      Store::kMaxValueBytes));
    }
    total += call_bytes(value);
  }
  check_call_size(total);
}

}  // namespace rankwise::store
