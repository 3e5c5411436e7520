#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <thread>

#include "backends/interface/scratch.h"
#include "backends/network/connector.h"

namespace rankwise::backends::network {

/// The messages to and from one peer. Packets have a connection of their own, from which the
/// callers receive. If it cannot be polled, a thread receives instead. A direct transport also has
/// a second connection, so that a long payload holds up no packet.
///
/// At most kWindow packets are sent and not yet popped, which bounds the memory at both ends. Every
/// packet reports how many its sender has popped, and a credit does so if none has for half the
/// window. That also proves that their sends are done, which not every transport can say at once.
class PeerChannel {
 public:
  static constexpr std::size_t kMaxPayload = std::size_t{128} << 10;

  /// What a group's channels share.
  struct Shared {
    Monitor& monitor;
    EventCount& event_count;  ///< It is notified as P2PChannel describes.
    Connector& packets;
    Connector* payloads;  ///< It is null unless the transport is direct.
    std::function<void()> request_service;
  };

  PeerChannel(int peer, const Shared& shared) : peer_(peer), shared_(shared) {}
  ~PeerChannel();

  /// Does what no caller may be there for: it connects, takes the last packets of a peer that
  /// leaves, and reports a broken connection. Returns whether it must run again soon.
  bool serve();

  /// These do what the methods of P2PChannel describe.
  bool try_send(const Packet& packet);
  std::optional<Packet> peek();
  void pop();
  std::unique_ptr<DirectTransfer> start_send(const Packet& message);
  std::unique_ptr<DirectTransfer> start_receive(Bytes room);

  /// Call it after the last packet. The peer closes the connection once it has received them all.
  void say_goodbye();
  bool is_delivering() const;

 private:
  static constexpr std::size_t kWindow = 32;
  static constexpr std::size_t kPosted = 4;

  struct Header {
    enum Kind : std::uint8_t { Packet, Credit, Goodbye };

    Envelope envelope{};
    std::uint64_t popped = 0;
    std::uint32_t size = 0;
    Kind kind = Packet;
  };

  struct PacketBuffer {
    Scratch memory;
    std::unique_ptr<Request> request;
    std::uint64_t number = 0;
  };

  struct SentCredit {
    Header header;
    std::unique_ptr<Request> request;
  };

  class Payload;

  enum ReceiveResult : std::uint8_t { Nothing, Something, Goodbye, Broken };

  bool connect();
  void start_receiving();
  bool drain();
  bool report_break();
  void note_break(const Connection& connection);
  template <class Enough>
  bool poll_until(Enough enough);
  ReceiveResult receive_next(Request::State (Request::*look)());
  Scratch take_spare();

  int peer_;
  const Shared& shared_;
  std::unique_ptr<Connection> packets_;
  std::unique_ptr<Connection> payloads_;
  std::atomic<bool> connected_{false};  ///< Only serve() uses the connections until then.
  bool watched_ = false;
  std::atomic<bool> close_signalled_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<bool> ended_{false};  ///< Whether the packets' connection has ended.
  std::atomic<const Connection*> broken_{nullptr};

  // Only serve() uses these.
  std::optional<Connector::Attempt> packets_attempt_;
  std::optional<Connector::Attempt> payloads_attempt_;
  std::byte close_byte_{};
  std::unique_ptr<Request> close_signal_;
  std::optional<Deadline> grace_period_;

  std::mutex receiving_;  ///< It guards the next two, and is taken before `mutex_`.
  ReceiveResult last_ = Nothing;
  std::deque<PacketBuffer> posted_;

  std::mutex mutex_;  ///< It guards the next three, and is never held around a call.
  std::uint64_t confirmed_ = 0;
  std::deque<Scratch> received_;
  std::vector<Scratch> spares_;

  // Only the callers use these.
  std::uint64_t sent_ = 0;
  std::uint64_t popped_ = 0;
  std::uint64_t reported_ = 0;
  std::uint64_t credits_sent_ = 0;
  std::deque<PacketBuffer> sending_;
  std::array<SentCredit, 2> credits_;
  std::unique_ptr<Request> own_close_signal_;
  std::unique_ptr<Request> goodbye_;
  std::unique_ptr<Request> payloads_flush_;
  std::thread thread_;
};

}  // namespace rankwise::backends::network
