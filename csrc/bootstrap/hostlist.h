#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace rankwise::bootstrap {

inline constexpr std::size_t kMaxNodes = std::size_t{1} << 20;

/// The names in a Slurm node list such as "gpu[08-10,12],rack[1-2]n[1-4],login", in its order.
/// Throws std::invalid_argument, with the reason alone, if it is malformed or over kMaxNodes.
std::vector<std::string> expand_hostlist(std::string_view list);

}  // namespace rankwise::bootstrap
