#pragma once

#include <memory>
#include <optional>
#include <string>

#include "rankwise/group.h"

namespace rankwise::init {

/// A group's options, completed from the environment and checked.
struct Settings {
  std::string backend;
  bool cpu_only = false;
  std::optional<int> gpu;  ///< If one was named.
  std::string nccl_library;
  int rank = 0;
  int world_size = 1;
  /// Both are set, unless there is a store or only one rank.
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  std::shared_ptr<Store> store;
  Seconds timeout{};
  std::string token;
  std::string host_id;

  /// Throws std::invalid_argument, naming the argument or the variable at fault.
  static Settings resolve(const GroupOptions& options);
};

}  // namespace rankwise::init
