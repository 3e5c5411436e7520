#pragma once

// A call carries only a checksum of an opaque dtype's name. This table gives errors the name back.

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "rankwise/buffer.h"

namespace rankwise::dtype_names {

void add(DType dtype, std::string_view name);
std::optional<std::string> find(DType dtype);

/// Whether the dtype has a name that this process has never seen.
bool is_unknown(DType dtype);

/// Returns the whole table, for the add_encoded() of another process.
std::string encode_all();
/// Adds those of the table's names that are `wanted`.
void add_encoded(std::string_view table, std::span<const DType> wanted);

}  // namespace rankwise::dtype_names
