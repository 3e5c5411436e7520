#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/interface/backend.h"
#include "transports/interface/transport.h"

namespace rankwise::backends::network {

using transports::Connection;
using transports::Content;
using transports::Request;
using transports::Transport;

/// How long a broken connection goes unreported, so that the coordinator can give the real cause.
inline constexpr Seconds kGracePeriod{2};

/// The longest that a leaving rank waits for its peers to take what it has sent.
inline constexpr Seconds kFlushTimeout{30};

/// Gives the coordinator time to report why a connection has broken. `check` throws once it has.
void await_explanation(const std::function<void()>& check, Seconds limit = kGracePeriod);

/// The pauses between polls of something that no event announces. They begin short, and grow.
class Backoff {
 public:
  Clock::duration next() {
    return std::exchange(pause_, std::min<Clock::duration>(pause_ * 5 / 4, kWaitSlice));
  }

 private:
  Clock::duration pause_ = std::chrono::microseconds(100);
};

/// Connects pairs of ranks when they first need it. Each end sends the other its address out of
/// band, so a rank learns only of the peers that it talks to.
class Connector {
 public:
  /// One end of a connection that is being made. The peer must make an Attempt too, and each pair
  /// makes only one.
  class Attempt {
   public:
    Attempt(Connector& connector, int peer);

    /// Returns the connection once it is made, and never waits. If it cannot be made, the group
    /// fails, which the caller must notice.
    std::unique_ptr<Connection> poll();

   private:
    void give_up(const std::string& details);

    Connector& connector_;
    int peer_;
    std::unique_ptr<Connection> connection_;
    std::string peer_address_;
    std::unique_ptr<Request> request_;
    Deadline deadline_ = Deadline::never();
    std::uint64_t made_ = 0;
    bool is_broken_ = false;
    bool has_failed_ = false;
  };

  /// Runs while a peer is awaited, and throws to end the wait.
  using Idle = std::function<void(int peer)>;

  Connector(const Setup& setup, std::shared_ptr<Transport> transport, std::string topic);
  ~Connector() { stop_listening(); }

  /// Call it before connecting. `on_request` runs when a peer wants to connect with this rank,
  /// under the rules for an OobChannel's reader.
  void listen(std::function<void(int)> on_request = {});
  void stop_listening() { oob_.listen(topic_, nullptr); }

  /// Makes an Attempt for each peer, and waits for all of them.
  std::vector<std::unique_ptr<Connection>> connect(std::span<const int> peers, const Idle& idle);

 private:
  std::optional<std::string> take_address(int peer);

  Monitor& monitor_;
  OobChannel& oob_;
  Seconds timeout_;
  std::shared_ptr<Transport> transport_;
  std::string topic_;
  std::uint64_t made_ = 0;  ///< The connections made so far. One thread polls all the attempts.
  std::mutex mutex_;
  std::condition_variable arrived_;
  bool has_news_ = false;
  std::map<int, std::string> addresses_;
};

}  // namespace rankwise::backends::network
