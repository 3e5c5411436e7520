#pragma once

// Calls to named handlers on other workers. Arguments and results are bytes.

#include <cstddef>
#include <functional>
#include <future>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/error.h"
#include "rankwise/group.h"

namespace rankwise::rpc {

/// A handler threw, or there is none of that name. The text names the worker. Calls can go on.
class RANKWISE_API RemoteError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Options {
  std::optional<Group> group{};      ///< Else the default group.
  std::optional<Seconds> timeout{};  ///< For calls that give none. Else the group's.
  /// Handlers that run at once. Each level of nested calls has as many again.
  int threads = 64;
  /// For a request or a reply. The least of all the workers' limits holds.
  std::size_t max_message_bytes = std::size_t{16} << 30;
};

/// It runs on threads of the library, several at once, and may make calls and wait for them.
using Handler = std::function<std::string(std::string_view)>;

/// Adds or replaces a handler. Do it before init_rpc, or an early call may not find it.
RANKWISE_API void register_handler(const std::string& name, Handler handler);

/// Collective. Starts serving as `name`. An empty or repeated name throws std::invalid_argument on
/// every rank.
RANKWISE_API void init_rpc(const std::string& name, const Options& options = {});

/// By rank in the group.
RANKWISE_API std::vector<std::string> worker_names();

/// Returns the handler's result, or throws RemoteError, PeerLostError or TimeoutError. A call is
/// never repeated, and one that has timed out may still run.
RANKWISE_API std::string rpc_sync(std::string_view to, std::string_view handler,
                                  std::string_view argument = {},
                                  std::optional<Seconds> timeout = std::nullopt);

/// As rpc_sync. It waits only to connect, while that worker has too many of its calls unanswered,
/// and until a large argument has been sent.
RANKWISE_API std::future<std::string> rpc_async(std::string_view to, std::string_view handler,
                                                std::string_view argument = {},
                                                std::optional<Seconds> timeout = std::nullopt);

/// Collective. Returns when every call in the job has finished, those of handlers included. If a
/// worker is lost, it waits for the calls of the others, and then throws PeerLostError.
/// By default it has no time limit, so that a server can wait in it.
RANKWISE_API void sync_rpc(std::optional<Seconds> timeout = std::nullopt);

/// As sync_rpc, and then stops serving, also if that throws.
RANKWISE_API void join_rpc(std::optional<Seconds> timeout = std::nullopt);

}  // namespace rankwise::rpc
