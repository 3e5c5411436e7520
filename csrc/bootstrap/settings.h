#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/launcher_env.h"
#include "rankwise/group.h"

namespace rankwise::bootstrap {

/// A group's options, completed from the environment and checked.
struct Settings {
  std::string backend;
  bool cpu_only = false;
  std::optional<int> gpu;  ///< It is set if the caller named one.
  std::string nccl_library;
  int rank = 0;
  int world_size = 1;

  enum InitMethod : std::uint8_t {
    AtMaster,         ///< At the address and the port. Both are set, unless there is only one rank.
    ThroughStore,     ///< Through the caller's RendezvousStore.
    ThroughTorchrun,  ///< torchrun's agent has the address and the port.
    OnThisHost,       ///< Through a Unix socket that is named after the job.
    AtJobPort,        ///< At the address, on a port that follows from the job's name.
  };
  InitMethod init_method = AtMaster;
  std::optional<LauncherInfo> launch;  ///< It is set if the launcher supplied anything.
  bool one_host = false;               ///< Whether the launcher says that all ranks share a host.
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  std::shared_ptr<RendezvousStore> store;

  /// A newcomer has no rank or size. It looks for the job on these hosts, under `master_port`.
  bool join = false;
  std::vector<std::string> job_hosts;

  Seconds timeout{};
  std::optional<std::string> token;
  bool encrypt = true;
  std::string host_id;

  // These are set only for a detail::IndependentGroup, which describes them.
  bool independent = false;
  std::vector<int> global_ranks;
  bool across_launches = false;
  std::string name;  ///< Newcomers know the job by this and by `master_port`.
  bool has_standby = true;
  std::function<void()> check;  ///< If it is set, it runs during the meeting, and may throw.

  int global_rank(int of) const { return global_ranks.empty() ? of : global_ranks[of]; }

  /// Throws std::invalid_argument, naming the argument or the variable at fault.
  static Settings resolve(const GroupOptions& options);
};

}  // namespace rankwise::bootstrap
