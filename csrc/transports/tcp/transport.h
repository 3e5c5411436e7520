#pragma once

#include <map>
#include <vector>

#include "transports/interface/driver.h"
#include "transports/tcp/listener.h"
#include "transports/tcp/tcp.h"

namespace rankwise::transports::tcp {

/// Watches all of a job's sockets in this process, and advances the connections that have work.
class Transport final : public transports::Transport,
                        public Driver,
                        public std::enable_shared_from_this<Transport> {
 public:
  explicit Transport(const Options& options);
  ~Transport() override { stop(); }

  std::unique_ptr<transports::Connection> open() override;
  void wake() override { Driver::wake(); }
  void prepare_to_sleep() override { Driver::prepare_to_sleep(); }
  void stop_polling() override { Driver::stop_polling(); }
  bool is_direct() const override { return true; }

  const net::Endpoint& endpoint() const { return listener_.endpoint(); }

  // The rest need a Lock.

  StreamContext& stream_context() { return context_; }

  /// Returns the connection's id, which no other process is likely to use.
  std::uint64_t add(Connection& connection);
  void remove(Connection& connection);

  /// Has the connection advanced at each step, until one moves nothing.
  void activate(Connection& connection);

  /// Like step(), but mostly reads that connection's socket without asking epoll.
  bool step_for(Connection& connection);

  /// Returns whether one more connection may have several streams, and counts it if so.
  bool reserve_streams();
  void release_streams() { --striping_; }

 private:
  bool step() override;
  int arm() override { return context_.epoll.get(); }
  bool has_unannounced_work() const override { return !active_.empty(); }

  void collect_events();
  bool advance_active();
  void accept_callers();
  void tick();

  StreamContext context_;
  Listener listener_;
  Seconds heartbeat_timeout_;
  Seconds tick_;
  Fd timer_;
  std::map<std::uint64_t, Connection*> connections_;
  std::vector<Connection*> active_;
  std::uint64_t last_id_ = 0;
  unsigned steps_ = 0;
  int striping_ = 0;
};

}  // namespace rankwise::transports::tcp
