#pragma once

#include <string>
#include <unordered_map>

#include "base/failure.h"
#include "store/key_request.h"

namespace rankwise::store {

/// What the store's calls mean, for the server and the file alike.
class KeyTable {
 public:
  /// Carries out a valid request. One that waits must have all its keys present.
  Store::Strings apply(const KeyRequest& request);

  /// Null if the key is not set.
  const std::string* find(const std::string& key) const;

  bool has_all(const Store::Strings& keys) const;

  /// The error for a wait that gave up on these keys.
  Failure timed_out(const Store::Strings& keys) const;

 private:
  std::string add(const std::string& key, std::string_view amount);
  Store::Strings get(const Store::Strings& keys) const;

  std::unordered_map<std::string, std::string> values_;
};

}  // namespace rankwise::store
