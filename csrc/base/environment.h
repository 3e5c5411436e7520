#pragma once

// The one place that reads environment variables. Spaces around a value are ignored. A bad value
// throws std::invalid_argument, naming the variable and the value.

#include <optional>
#include <string>
#include <vector>

#include "rankwise/runtime.h"

namespace rankwise::env {

inline constexpr int kMaxWorldSize = 1 << 20;

/// An empty value counts as unset, since scripts commonly write `NAME=` to mean that.
std::optional<std::string> setting(const char* name);
std::optional<int> integer(const char* name, int least, int most);
/// A relative path counts as unset, as the XDG specification asks.
std::optional<std::string> folder(const char* name);

std::optional<int> rank();                 ///< RANK
std::optional<int> world_size();           ///< WORLD_SIZE
std::optional<int> local_rank();           ///< LOCAL_RANK
std::optional<std::string> master_addr();  ///< MASTER_ADDR
std::optional<int> master_port();          ///< MASTER_PORT
std::optional<std::string> backend();      ///< RANKWISE_BACKEND
std::optional<std::string> token();        ///< RANKWISE_TOKEN
/// Whether `rankwise run` has made that token for one job, as RANKWISE_JOB_TOKEN shows.
bool token_is_launchers();
bool join();                                   ///< RANKWISE_JOIN, or false
bool encrypt();                                ///< RANKWISE_ENCRYPT, or true
Seconds timeout();                             ///< RANKWISE_TIMEOUT, or 600
Seconds heartbeat_timeout();                   ///< RANKWISE_HEARTBEAT_TIMEOUT, or 60
std::optional<std::string> log_level();        ///< RANKWISE_LOG
std::string host_id();                         ///< RANKWISE_HOST_ID, or empty
std::vector<std::string> socket_interfaces();  ///< GLOO_SOCKET_IFNAME, a list with commas
std::optional<std::string> mesh();             ///< RANKWISE_MESH

struct PortRange {
  int first = 0;
  int last = 0;
};
std::optional<PortRange> port_range();  ///< RANKWISE_PORT_RANGE

/// Whether torchrun's agent has a store of its own on MASTER_PORT.
bool torchrun_holds_port();

/// `rankwise run` keeps MASTER_PORT free for torch.distributed, whose rank 0 must listen there. It
/// hosts the job's store on another port, to which this redirects.
struct LauncherStore {
  std::string host;
  int master_port = 0;
  int port = 0;
};
std::optional<LauncherStore> launcher_store();  ///< RANKWISE_STORE

/// While it exists, each "NAME=value" is in the environment, unless NAME was set already. Unlike
/// setenv, it frees nothing that another thread may be reading, and leaks a copy of the table
/// instead.
class Defaults {
 public:
  explicit Defaults(const std::vector<std::string>& settings);
  ~Defaults();
  Defaults(const Defaults&) = delete;
  Defaults& operator=(const Defaults&) = delete;

 private:
  std::vector<std::string> added_;
};

}  // namespace rankwise::env
