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

/// How long a broken connection goes unreported, so that the coordinator can give the real cause.
inline constexpr Seconds kGracePeriod{2};

/// The longest that a leaving rank waits for its peers to take what it has sent.
inline constexpr Seconds kFlushTimeout{30};

/// Gives the coordinator time to report why a connection has broken. `check` throws once it has.
void await_explanation(const std::function<void()>& check, Seconds limit = kGracePeriod);

/// Connects pairs of ranks when they first need it. Each end sends the other its address out of
/// band, so a rank learns only of the peers that it talks to.
class Connector {
 public:
  /// Runs while a peer is awaited, and throws to end the wait.
  using Idle = std::function<void(int peer)>;

  Connector(const Setup& setup, std::shared_ptr<Transport> transport, std::string topic);
  ~Connector() { stop_listening(); }

  /// Call it before connect(). `on_request` runs when a peer wants to connect with this rank, under
  /// the rules for an OobChannel's reader.
  void listen(std::function<void(int)> on_request = {});
  void stop_listening() { oob_.listen(topic_, nullptr); }

  /// Returns a connection to each peer, once those have asked for this rank too. Ask for a peer
  /// only once. If one cannot be reached the group fails, which `idle` must notice.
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
