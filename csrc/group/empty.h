#pragma once

#include <cstddef>
#include <memory>

namespace rankwise::group {

class GroupImpl;

/// Does what Group::empty describes.
std::shared_ptr<std::byte> empty(GroupImpl& group, std::size_t count, std::size_t element_bytes);

}  // namespace rankwise::group
