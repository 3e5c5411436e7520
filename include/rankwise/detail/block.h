#pragma once

// What is in `detail` serves the Python module. It is not API, and may change in any release.

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "rankwise/export.h"

namespace rankwise::detail {

/// Received bytes, aligned for any array. Its pages are not touched until they are filled.
class RANKWISE_API Block {
 public:
  Block() = default;
  explicit Block(std::size_t size);

  char* data() const { return bytes_.get(); }
  std::size_t size() const { return bytes_ ? size_ : 0; }
  std::string_view view() const { return {data(), size()}; }

 private:
  struct Free {
    void operator()(char* bytes) const { std::free(bytes); }
  };

  std::unique_ptr<char, Free> bytes_;
  std::size_t size_ = 0;
};

}  // namespace rankwise::detail
