#pragma once

// What this process could use, as `rankwise doctor` shows it.

#include <string>
#include <vector>

#include "rankwise/group.h"

namespace rankwise {

struct Finding {
  /// "libraries", "simd", "shm", "tcp", "gloo", "ucx", "nccl", "launcher", "address", "secret" or
  /// "encryption".
  std::string topic;
  bool ok = false;
  std::string text;  ///< For people: what was found, or why it cannot be used.
};

/// Tries the backends, and works out how a group with these options would form. It meets no other
/// process, and a problem is a finding, not an exception.
RANKWISE_API std::vector<Finding> examine(const GroupOptions& options = {});

/// The GPUs that this process can use: 0 if there is no driver, or no support in this build.
RANKWISE_API int count_gpus();

}  // namespace rankwise
