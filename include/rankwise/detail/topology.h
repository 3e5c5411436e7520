#pragma once

// What is in `detail` serves the Python module. It is not API, and may change in any release.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/export.h"

namespace rankwise::detail {

/// The domains that hold some CPUs, from the widest level to the narrowest. Each is named by its
/// lowest CPU, or is -1 if the CPUs span several domains of that level or the kernel does not say.
struct Locality {
  enum Level : std::uint8_t { Package, NumaNode, Cache, Core, kLevels };

  std::array<int, kLevels> domains{-1, -1, -1, -1};

  // NOLINTNEXTLINE(modernize-use-nullptr): the generated comparison has a literal 0.
  friend auto operator<=>(const Locality&, const Locality&) = default;
};

/// A limit on the CPU time of a control group.
struct CpuQuota {
  std::uint64_t cgroup = 0;  ///< It is the same for all processes that share the limit.
  double cpus = 0;
};

// `root` is the folder that holds /sys and /proc.

/// Reads from sysfs where the CPUs lie. They must ascend.
RANKWISE_API Locality locality_of(const std::vector<int>& cpus, const std::string& root = "");

/// The tightest quota of this process's control group and of those above it.
RANKWISE_API std::optional<CpuQuota> cpu_quota(const std::string& root = "");

}  // namespace rankwise::detail
