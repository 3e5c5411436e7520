#pragma once

// The one place that reads environment variables. Spaces around a value are ignored. A bad value
// throws std::invalid_argument, naming the variable and the value.

#include <optional>
#include <string>
#include <vector>

#include "rankwise/runtime.h"

namespace rankwise::env {

inline constexpr int kMaxWorldSize = 1 << 20;

std::optional<int> rank();                     ///< RANK
std::optional<int> world_size();               ///< WORLD_SIZE
std::optional<int> local_rank();               ///< LOCAL_RANK
std::optional<std::string> master_addr();      ///< MASTER_ADDR
std::optional<int> master_port();              ///< MASTER_PORT
std::optional<std::string> backend();          ///< RANKWISE_BACKEND
std::string token();                           ///< RANKWISE_TOKEN, or empty
Seconds timeout();                             ///< RANKWISE_TIMEOUT, or 600
Seconds heartbeat_timeout();                   ///< RANKWISE_HEARTBEAT_TIMEOUT, or 60
std::optional<std::string> log_level();        ///< RANKWISE_LOG
std::string host_id();                         ///< RANKWISE_HOST_ID, or empty
std::vector<std::string> socket_interfaces();  ///< GLOO_SOCKET_IFNAME, a list with commas

/// The variable by which a launcher names this job, such as "SLURM_JOB_ID=812", or empty.
std::string job_id();

}  // namespace rankwise::env
