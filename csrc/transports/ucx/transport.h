#pragma once

#include <sys/socket.h>

#include <map>
#include <optional>
#include <vector>

#include "transports/interface/transport.h"
#include "transports/ucx/async_thread_pause.h"
#include "transports/ucx/context.h"
#include "transports/ucx/worker.h"

namespace rankwise::transports::ucx {

class Connection;

/// Gives each connection an endpoint of its own, through one listener. The listener exists only
/// while a connection lacks its endpoint, because a stranger's bytes on it can fail one of UCX's
/// assertions.
///
/// Endpoints that are made from a worker's address would not do. UCX pairs those by their order,
/// which differs between two ranks, and over TCP closing one does not stop it writing to buffers.
class Transport final : public transports::Transport,
                        public std::enable_shared_from_this<Transport> {
 public:
  explicit Transport(const std::string& address);
  ~Transport() override;

  std::unique_ptr<transports::Connection> open() override;
  void wake() override { worker_.wake(); }
  void prepare_to_sleep() override { worker_.prepare_to_sleep(); }
  void stop_polling() override { worker_.stop_polling(); }
  std::string describe() const override;

  Worker& worker() { return worker_; }

  // The rest need a Lock.

  /// Returns where it listens, such as "10.0.0.1 port 40123".
  std::string listen();
  /// A connection calls it once it has its endpoint. One that never gets it must keep the listener,
  /// which UCX would go on using for a half-made connection.
  void stop_listening() { --listening_for_; }

  /// Returns the connection's id, which is 56 bits that a stranger cannot guess.
  std::uint64_t add(Connection& connection);
  void forget(std::uint64_t id) { connections_.erase(id); }

  /// Makes an endpoint for `connection`, and asks for the peer's connection with that id.
  ucs_status_t connect_endpoint(Connection& connection, const std::string& place,
                                const std::uint64_t& id);

  /// Closes an endpoint, and returns once UCX has let go of what was in flight on it.
  void close_endpoint(ucp_ep_h endpoint);

 private:
  struct EndpointState {
    Connection* connection = nullptr;  ///< It is null until the peer has sent an id.
    std::string error_text{};
  };

  void make_listener();
  ucs_status_t make_endpoint(ucp_ep_params_t params, ucp_ep_h& made);
  void accept(ucp_ep_h endpoint, std::uint64_t id);
  void fail(ucp_ep_h endpoint, std::string error_text);
  /// Drives the worker until nothing moves, or for a bounded number of steps.
  void drain();
  void run_deferred();

  Access access_;
  Context context_;
  std::map<std::uint64_t, Connection*> connections_;
  std::map<ucp_ep_h, EndpointState> endpoints_;
  std::vector<ucp_ep_h> failed_;
  ucp_listener_h listener_ = nullptr;
  int listening_for_ = 0;
  std::optional<AsyncThreadPause> last_pause_;
  Worker worker_;
};

}  // namespace rankwise::transports::ucx
