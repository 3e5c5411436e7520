#pragma once

// What all the functions of the C interface share: the handles' contents, and the way from
// exceptions to status codes.

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <vector>

#include "rankwise/detail/block.h"
#include "rankwise/group.h"
#include "rankwise/rankwise_c.h"

// NOLINTBEGIN(readability-identifier-naming): the C header names these.

struct rw_group {
  rankwise::Group group;
};

struct rw_work {
  rankwise::Work work;
};

struct rw_parts final : rankwise::Inbox {
  void* allocate(int index, std::size_t bytes) override;
  /// Begins another call. The last one's results are kept meanwhile, as they may be its input.
  void reset();

  std::vector<std::span<char>> rooms;
  bool has_callers_rooms = false;
  std::vector<rankwise::detail::Block> owned;
  std::vector<rankwise::detail::Block> owned_before;
};

// NOLINTEND(readability-identifier-naming)

namespace rankwise::c_api {

/// Keeps the exception that is being handled as this thread's last failure.
rw_status record_failure() noexcept;

template <class Body>
rw_status status_of(Body body) noexcept {
  try {
    body();
    return RW_OK;
  } catch (...) {
    return record_failure();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw std::invalid_argument(fmt::format("{} is NULL", name));
  return *pointer;
}

inline std::optional<Seconds> timeout_of(double seconds) {
  return seconds == static_cast<double>(RW_NO_TIMEOUT) ? std::nullopt
                                                       : std::optional(Seconds(seconds));
}

/// Returns how much of a struct both the program and this library know. `oldest` is its size in the
/// first version that had it.
template <class Struct>
std::size_t common_size(const Struct& given, std::size_t oldest, const char* initialiser) {
  if (given.struct_size < oldest) {
    throw std::invalid_argument(
        fmt::format("struct_size is {}; start from {}", given.struct_size, initialiser));
  }
  if (given.struct_size > sizeof(Struct)) {
    throw std::invalid_argument(fmt::format(
        "struct_size is {}, and this version's {} has {}; the program needs a later library",
        given.struct_size, initialiser, sizeof(Struct)));
  }
  return given.struct_size;
}

/// Reads a struct from a program of any age. Fields that it lacks keep their `defaults`.
template <class Struct>
Struct read_struct(const Struct& given, Struct defaults, std::size_t oldest,
                   const char* initialiser) {
  std::memcpy(&defaults, &given, common_size(given, oldest, initialiser));
  return defaults;
}

}  // namespace rankwise::c_api
