#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

namespace rankwise {

/// What Group::empty returns: a span that owns its elements. Copies refer to the same elements,
/// which are freed with the last copy. It may outlive its group.
template <class T>
class SharedArray : public std::span<T> {
 public:
  SharedArray() = default;
  SharedArray(std::shared_ptr<std::byte> memory, std::size_t count)
      : std::span<T>(reinterpret_cast<T*>(memory.get()), count), memory_(std::move(memory)) {}

 private:
  std::shared_ptr<std::byte> memory_;
};

}  // namespace rankwise
