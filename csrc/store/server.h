#pragma once

#include <unordered_set>

#include "coordinator/coordinator.h"
#include "net/socket.h"
#include "store/key_service.h"

namespace rankwise::store {

/// How long a store stays up for clients that are still busy, once its owner wants to close it.
inline constexpr Seconds kLinger{30};

/// Hands each message on the store's port to the keys or to the coordinator.
class Router final : public net::Service {
 public:
  Router(net::Loop& loop, bool rank_0_hosts, coordinator::JoinRequest host = {})
      : coordinator_(loop, rank_0_hosts, std::move(host)) {}

  /// Whether a job is running, or another process is connected and is not waiting for the next job.
  bool in_use() const;
  coordinator::Coordinator& coordinator() { return coordinator_; }

  void arrived(net::Peer& peer) override;
  void request(net::Peer& peer, std::uint32_t id, std::string_view payload) override;
  void cancel(net::Peer& peer, std::uint32_t id) override;
  void notification(net::Peer& peer, std::string_view payload) override;
  void gone(net::Peer& peer, const net::CloseInfo& close_info) override;

 private:
  Process self_ = Process::self();
  std::unordered_set<net::Peer*> other_processes_;
  KeyService keys_;
  coordinator::Coordinator coordinator_;
};

/// Serves the keys and the coordinator on one port, on a loop's thread.
class Server {
 public:
  /// With `rank_0_hosts`, it refuses ranks of another job than that of `host`.
  Server(Fd listener, net::Key key, bool rank_0_hosts, const coordinator::JoinRequest& host = {},
         std::shared_ptr<net::Loop> loop = std::make_shared<net::Loop>());
  /// The ranks of a job that is still running then choose another coordinator. The keys are lost.
  ~Server();

  int port() const { return port_; }
  /// As net::Server::refusals.
  std::string refusals();

  /// As Router::in_use.
  bool in_use();
  /// Waits, at most `limit`, until all jobs have ended and other processes have disconnected. It
  /// does not wait for the ranks of the next job, which reconnect. It can be interrupted.
  void linger(Seconds limit);

 private:
  int port_;
  std::shared_ptr<net::Loop> loop_;
  std::unique_ptr<Router> router_;  ///< These two live on the loop's thread.
  std::unique_ptr<net::Server> server_;
};

}  // namespace rankwise::store
