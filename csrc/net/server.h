#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/failure.h"
#include "net/connection.h"
#include "net/hello.h"

namespace rankwise::net {

class Server;

/// A client that has passed the handshake, as a server's Service sees it.
class Peer {
 public:
  Peer() = default;
  explicit Peer(Process process) : process_(std::move(process)) {}
  virtual ~Peer() = default;

  const Process& process() const { return process_; }
  /// The address of this host at which the client reached it.
  virtual std::string reached_address() const { return connection_->local_address(); }

  /// Whether the client has been heard from lately.
  bool is_responsive() const { return !connection_ || connection_->is_responsive(); }

  /// As Server::refusals, of the server that it has reached.
  std::string refusals() const;

  void reply(std::uint32_t id, Connection::Payload payload);
  void reply(std::uint32_t id, std::string payload = {});
  void reject(std::uint32_t id, const Failure& failure);
  void notify(Connection::Payload payload);
  void send_frames(std::shared_ptr<const Frames> frames) { connection_->send(std::move(frames)); }

 private:
  friend class Server;

  virtual void send(FrameKind kind, std::uint32_t id, Connection::Payload payload) {
    connection_->send(kind, id, std::move(payload));
  }

  std::shared_ptr<Connection> connection_;
  const Server* server_ = nullptr;
  /// Its place among the server's unproven clients. It is empty once it has been welcomed.
  std::optional<std::list<Peer*>::iterator> unproven_;
  Process process_;
};

/// What a server does for its clients. Everything runs on the loop's thread. An exception from
/// request() is sent to the client as a rejection; one from notification() drops the client.
class Service {
 public:
  virtual ~Service() = default;

  virtual void arrived(Peer& peer) = 0;
  virtual void request(Peer& peer, std::uint32_t id, std::string_view payload) = 0;
  /// The client has stopped waiting. The request must now be answered, if it has not been.
  virtual void cancel(Peer& peer, std::uint32_t id) = 0;
  virtual void notification(Peer& peer, std::string_view payload) = 0;
  virtual void part(Peer& peer, detail::Block block);
  /// The last call with this peer.
  virtual void gone(Peer& peer, const CloseInfo& close_info) = 0;
};

/// Accepts connections and hands those that prove the key to a Service. It lives on its loop's
/// thread.
class Server {
 public:
  Server(Loop& loop, Fd listener, Key key, std::size_t max_frame, Service& service);

  /// Stops listening, and says goodbye to every client.
  void leave();
  bool has_clients() const { return !peers_.empty(); }

  /// Returns sentences that name the processes which came with a different secret, for the error of
  /// a wait that they may explain. It begins with a space, or is empty.
  std::string refusals() const;

 private:
  void watch_listener();
  void accept_all();
  void refuse_waiting(std::string_view reason);
  void admit(Fd socket);
  void limit_strangers();
  void handle(Peer& peer, Frame& frame);
  void greet(Peer& peer, const Frame& frame);

  Loop& loop_;
  Key key_;
  std::size_t max_frame_;
  Service& service_;
  Fd spare_;  ///< It is closed for a moment when descriptors run out, to tell a client so.
  Fd listener_;
  std::optional<Handle<uv_poll_t>> poll_;
  Timer retry_accept_;
  std::optional<Deadline> shortage_;  ///< When clients stop waiting for a descriptor.
  bool warned_ = false;
  std::map<std::string, std::string> refused_;  ///< The last claimed name from each address.
  std::list<Peer*> unproven_;                   ///< The oldest comes first.
  std::unordered_map<Peer*, std::unique_ptr<Peer>> peers_;
};

}  // namespace rankwise::net
