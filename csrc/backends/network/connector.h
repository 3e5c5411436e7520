#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "backends/interface/backend.h"
#include "transports/interface/transport.h"

namespace rankwise::backends::network {

using transports::Connection;
using transports::Request;
using transports::Transport;

/// How long a broken connection goes unreported, so that the store can give the real cause.
inline constexpr Seconds kGracePeriod{2};

/// The longest that a leaving rank waits for its peers to take what it has sent.
inline constexpr Seconds kFlushTimeout{30};

/// Connects pairs of ranks when they first need it. Each end sends the other its address through
/// the store, so a rank learns only of the peers that it talks to.
class Connector {
 public:
  /// Runs while a peer is awaited, and throws to end the wait.
  using Idle = std::function<void(int peer)>;

  Connector(const Setup& setup, std::shared_ptr<Transport> transport, std::string topic);
  ~Connector() { stop_listening(); }

  /// Call it before dialling. `on_request(peer)` says that a peer has dialled this rank, under the
  /// OobChannel's rules for a reader.
  void listen(std::function<void(int)> on_request = {});
  void stop_listening() { oob_.listen(topic_, nullptr); }

  /// Returns a wire to each peer, once those have dialled this rank too. Dial a peer only once. If
  /// it cannot be reached the group fails, which `idle` must notice.
  std::vector<std::unique_ptr<Connection>> connect(std::span<const int> peers, const Idle& idle);

 private:
  std::unique_ptr<Connection> open(int peer, const Idle& idle);
  std::string await_address(int peer, const Idle& idle);
  [[noreturn]] void give_up(int peer, const std::string& details, const Idle& idle);

  Monitor& monitor_;
  OobChannel& oob_;
  Seconds timeout_;
  std::shared_ptr<Transport> transport_;
  std::string topic_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<int, std::string> addresses_;
};

}  // namespace rankwise::backends::network
