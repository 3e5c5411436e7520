#pragma once

#include <memory>
#include <string>

#include "net/loop.h"
#include "net/socket.h"
#include "coordinator/protocol.h"

namespace rankwise::store {

/// The longest that a store outlasts its owner's wish to close it, for clients that are still busy.
inline constexpr Seconds kLinger{30};

/// Serves keys and jobs, on a thread of its own.
class Server {
 public:
  /// With `rank_0_hosts`, ranks of another job than that of `host` are refused.
  Server(Fd listener, std::string token, bool rank_0_hosts, const JoinRequest& host = {});
  ~Server();

  int port() const { return port_; }

  /// Waits, at most `limit`, until all jobs have ended and other processes have disconnected.
  /// Ranks that wait for the next job are not waited for: they reconnect. It can be interrupted.
  void linger(Seconds limit);

 private:
  struct State;

  int port_;
  net::Loop loop_;
  std::unique_ptr<State> state_;
};

}  // namespace rankwise::store
