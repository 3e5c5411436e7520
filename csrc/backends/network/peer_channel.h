#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "backends/interface/scratch.h"
#include "backends/network/connector.h"

namespace rankwise::backends::network {

/// The records to and from one peer, on a wire of their own. A thread connects it, and then takes
/// in whatever comes, so a send never waits for the peer's program. If the wire can be polled,
/// those who look for records take them in themselves, and the thread sleeps until the peer knocks
/// to say that a goodbye is coming.
///
/// At most kWindow records are sent and not yet popped, which bounds the memory at both ends. A
/// receipt reports that half of them have been. It also proves that their sends are done, which a
/// transport cannot say without waiting.
class PeerChannel {
 public:
  static constexpr std::size_t kMaxPayload = std::size_t{128} << 10;

  /// It rings the bell when a record arrives or room is made.
  PeerChannel(int peer, Connector& connector, Monitor& monitor, EventCount& event_count);
  ~PeerChannel();

  /// As those of P2PChannel.
  bool try_send(const Packet& packet);
  std::optional<Packet> peek();
  void pop();

  /// Follows the last record. The peer answers by cutting the wire, once it has taken them all in.
  void say_goodbye();
  bool is_delivering() const;

 private:
  static constexpr std::size_t kWindow = 32;
  static constexpr std::size_t kPosted = 4;

  struct Header {
    enum Kind : std::uint8_t { Packet, Credit, Goodbye };

    Envelope envelope{};
    std::uint32_t size = 0;
    Kind kind = Packet;
  };

  struct PacketBuffer {
    Scratch memory;
    std::unique_ptr<Request> request;
  };

  struct Stopped {};
  enum ReceiveResult : std::uint8_t { Nothing, Something, Goodbye, Broken };

  void serve(Connector& connector);
  void on_receive(int channel);
  void leave_to_callers(Connection& connection);
  template <class Enough>
  bool poll_until(Enough enough);
  ReceiveResult receive_next(Request::State (Request::*look)());
  void check_running() const;

  int peer_;
  Monitor& monitor_;
  EventCount& event_count_;

  /// The transport reports news while it holds its own lock, so this is never held around a call.
  mutable std::mutex mutex_;
  std::condition_variable signalled_;
  bool close_signalled_ = false;
  bool stopping_ = false;
  bool ended_ = false;                      ///< Whether the wire has.
  std::unique_ptr<Connection> connection_;  ///< Null until it is connected.

  std::mutex receiving_;  ///< Guards the next three, and comes before the other lock.
  bool polled_ = false;
  ReceiveResult last_ = Nothing;
  std::deque<PacketBuffer> posted_;

  std::uint64_t sent_ = 0;
  std::uint64_t confirmed_ = 0;
  std::uint64_t popped_ = 0;
  std::array<PacketBuffer, kWindow> sending_;
  std::array<std::unique_ptr<Request>, 2> credits_;
  std::unique_ptr<Request> own_close_signal_;
  std::unique_ptr<Request> goodbye_;
  bool watched_ = false;
  std::deque<Scratch> received_;
  std::vector<Scratch> spares_;
  std::thread thread_;
};

}  // namespace rankwise::backends::network
