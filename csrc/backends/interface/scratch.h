#pragma once

#include <cstddef>
#include <memory>

namespace rankwise::backends {

/// Working memory that is kept from call to call. Pages that are never used cost nothing.
class Scratch {
 public:
  /// Makes room for that many bytes. If it has to grow, the contents are lost.
  std::byte* reserve(std::size_t bytes) {
    if (bytes > size_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
      size_ = bytes;
    }
    return data();
  }

  std::byte* data() const { return data_.get(); }

 private:
  std::unique_ptr<std::byte[]> data_;
  std::size_t size_ = 0;
};

}  // namespace rankwise::backends
