#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/deadline.h"
#include "net/connection.h"
#include "net/hello.h"
#include "net/socket.h"

namespace rankwise::net {

/// Sends requests and notifications to one Server. Any thread may use it, though the loop's thread
/// may only notify. A request that waits holds up no other.
class Client {
 public:
  struct Options {
    Key key;
    ClientInfo client_info;
    std::size_t max_frame = 0;
    /// These three run on the loop's thread. `ended` is not called after close().
    std::function<void(std::string_view)> notification{};
    std::function<void(const CloseInfo&)> ended{};
    std::function<void(detail::Block)> part{};
    std::string server_name = "the store";  ///< Errors use this name.
  };

  /// Thrown by a request when the connection has ended.
  struct Disconnected : std::exception {
    CloseInfo close_info;
    explicit Disconnected(CloseInfo how) : close_info(std::move(how)) {}
    const char* what() const noexcept override { return close_info.reason.c_str(); }
  };

  /// Makes one attempt. Returns null and sets `why` if a later one might succeed, and throws
  /// RendezvousError if the other end refuses us or is something else. That may be WrongSecret.
  static std::unique_ptr<Client> connect(std::shared_ptr<Loop> loop, const Endpoint& server,
                                         Options options, const Deadline& deadline,
                                         std::string& why);

  /// Returns at once, with a client of an IP address that may still be connecting. Returns null if
  /// the attempt has failed already.
  static std::unique_ptr<Client> start(std::shared_ptr<Loop> loop, const Endpoint& server,
                                       Options options);

  ~Client();

  /// Whether the server has proved the key, and the connection has not ended since.
  bool is_open();
  /// Says how the connection has ended, if it has.
  std::optional<CloseInfo> close_info();

  /// Returns the reply, or throws the server's rejection. At the deadline it cancels the request,
  /// which makes the server say what was missing. `check` runs during the wait, and may throw.
  std::string call(std::string request, const Deadline& deadline,
                   const std::function<void()>& check = {});

  void notify(std::string notification);

  /// Call it on the loop's thread.
  void send_frames(std::shared_ptr<const Frames> frames) { connection_->send(std::move(frames)); }
  /// Begins what close() waits for. Call it on the loop's thread.
  void leave() { connection_->leave(); }

  /// Delivers what was sent, and says goodbye.
  void close();

  /// Our own IP address on this connection.
  const std::string& local_address() const { return local_address_; }
  /// The server's IP address. It is empty for a client from start().
  const std::string& remote_address() const { return remote_address_; }

 private:
  Client(std::shared_ptr<Loop> loop, Fd socket, Options options);

  void send(FrameKind kind, std::uint32_t id, std::string payload = {});
  void receive(Frame&& frame);
  void welcomed(Process server);
  void ended(const CloseInfo& close_info);

  std::shared_ptr<Loop> loop_;
  Options options_;
  std::string local_address_;
  std::string remote_address_;
  std::shared_ptr<Connection> connection_;  ///< Only the loop's thread uses it.

  std::mutex mutex_;
  std::condition_variable changed_;
  bool established_ = false;
  bool closing_ = false;
  std::optional<CloseInfo> close_info_;
  std::uint32_t next_id_ = 0;
  std::unordered_map<std::uint32_t, std::optional<Frame>> replies_;
};

}  // namespace rankwise::net
