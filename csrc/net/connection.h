#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/process.h"
#include "net/frame.h"
#include "net/loop.h"
#include "net/tls.h"

namespace rankwise::net {

/// How a connection ended.
struct CloseInfo {
  bool goodbye = false;  ///< The other end left on purpose.
  std::string reason;    ///< A clause such as "its connection closed".
  bool refused = false;  ///< What it sent was unacceptable, so trying again is no use.
  bool evicted = false;  ///< It was this end that fell silent, and the other declared it lost.
  bool wrong_secret = false;
  bool closed = false;  ///< The other end's kernel closed it, as it does when a process dies.
  bool timely = false;  ///< Until then the other end was heard from, and this one was running.
  Seconds heartbeat_timeout{};
};

/// A server that cannot even begin a handshake sends this and its reason, in place of TLS.
inline constexpr std::string_view kPlainRefusal = "rankwise refuses: ";

/// Complete frames whose bytes lie in several pieces. It is dropped once they are encrypted, or
/// never will be.
struct Frames {
  virtual ~Frames() = default;

  std::vector<std::string_view> pieces;
};

/// Sends and receives frames over TLS on one socket, with heartbeats. It lives on its loop's
/// thread.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Payload = std::shared_ptr<const std::string>;

  /// A callback may drop the last reference to the Connection.
  struct Events {
    /// An exception ends the connection, with its text as the reason.
    std::function<void(Frame&&)> frame;
    /// Called once, unless the Connection is destroyed first. Nothing is called after it.
    std::function<void(const CloseInfo&)> ended;
  };

  /// A server's end stops reading while much output is unsent, so that a client that asks and never
  /// listens cannot fill its memory. Frames that are sent before the handshake is over wait for it.
  Connection(Loop& loop, Fd socket, TlsSession::Role role, const Key& key, Events events);
  ~Connection();

  /// Empty once it has ended.
  std::string local_address() const;

  /// On a server, whether the client's first message was made with the key.
  bool has_seen_key() const { return !claimed_name().empty(); }
  const std::string& claimed_name() const { return tls_.claimed_name(); }

  /// Whether the other end has been heard from lately.
  bool is_responsive() const;

  /// Ends the handshake's limits, and starts the heartbeats. A peer that is stopped in a debugger
  /// may be silent for any time.
  void establish(std::size_t max_frame, Seconds heartbeat_timeout, Process peer);

  void send(FrameKind kind, std::uint32_t id, Payload payload);
  void send(FrameKind kind, std::uint32_t id = 0, std::string payload = {});
  void send(std::shared_ptr<const Frames> frames);

  /// Says goodbye, and ends once the other side has closed or a short time has passed. Closing at
  /// once could reset the connection, and destroy frames that were not yet delivered.
  void leave();

  /// Ends it at the loop's next turn, and allocates nothing until then.
  void drop_for_lack_of_memory();

 private:
  uv_stream_t* stream() const { return reinterpret_cast<uv_stream_t*>(tcp_->get()); }
  std::size_t unsent() const { return queued_bytes_ + uv_stream_get_write_queue_size(stream()); }
  void start_reading();
  template <class Step>
  void attempt(Step step);
  bool shake_hands(std::string_view& input);
  void decrypt(std::string_view input);
  void receive(std::string_view bytes);
  void flush();
  void write(std::string bytes);
  void wrote();
  void tick();
  CloseInfo eviction();
  void note_pause();
  void end(CloseInfo close_info);

  Events events_;
  bool throttle_;
  TlsSession tls_;
  int fd_;
  std::optional<Handle<uv_tcp_t>> tcp_;  ///< Empty once it has ended.
  FrameDecoder decoder_;
  std::optional<std::string> held_;  ///< Input that waits, while reading is stopped.
  std::deque<std::shared_ptr<const Frames>> queued_;  ///< They are encrypted as the socket drains.
  std::size_t queued_bytes_ = 0;
  std::size_t next_piece_ = 0;  ///< These two say how far the first has been encrypted.
  std::size_t next_byte_ = 0;
  Timer timer_;
  std::optional<Seconds> heartbeat_timeout_;
  Process peer_;
  int silent_ticks_ = 0;
  Clock::time_point last_tick_;
  Deadline just_woke_{Seconds{0}};
  std::size_t unsent_at_tick_ = 0;
  bool leaving_ = false;
  bool out_of_memory_ = false;
};

}  // namespace rankwise::net
