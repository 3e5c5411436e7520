#pragma once

#include <memory>
#include <optional>
#include <string>

#include "bootstrap/launcher_env.h"
#include "rankwise/group.h"

namespace rankwise::bootstrap {

/// A group's options, completed from the environment and checked.
struct Settings {
  std::string backend;
  bool cpu_only = false;
  std::optional<int> gpu;  ///< If one was named.
  std::string nccl_library;
  int rank = 0;
  int world_size = 1;

  enum InitMethod : std::uint8_t {
    AtMaster,         ///< At the address and the port. Both are set, unless there is only one rank.
    ThroughStore,     ///< The caller's.
    ThroughTorchrun,  ///< torchrun's agent has the address and the port.
    OnThisHost,       ///< By the job's name alone.
    AtJobPort,        ///< At the address, on a port that follows from the job's name.
  };
  InitMethod init_method = AtMaster;
  std::optional<LauncherInfo> launch;  ///< If it supplied anything.
  bool one_host = false;               ///< If the launcher says so.
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  std::shared_ptr<RendezvousStore> store;

  Seconds timeout{};
  std::string token;
  std::string host_id;

  /// Throws std::invalid_argument, naming the argument or the variable at fault.
  static Settings resolve(const GroupOptions& options);
};

}  // namespace rankwise::bootstrap
