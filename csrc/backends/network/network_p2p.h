#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/network/peer_channel.h"

namespace rankwise::backends::network {

/// The P2PChannel over the network. Two ranks connect when one of them first sends to the other.
/// One thread serves all the channels, so neither that nor leaving waits for the peer's program.
class NetworkP2P final : public P2PChannel {
 public:
  NetworkP2P(const Setup& setup, const std::shared_ptr<Transport>& transport,
             EventCount& event_count);
  ~NetworkP2P() override;

  std::size_t eager_bytes(int /*peer*/) const override {
    return payloads_ ? PeerChannel::kMaxPayload : kMinPayload;
  }
  std::unique_ptr<DirectTransfer> start_send(int peer, const Packet& message) override {
    return payloads_ ? channel_to(peer).start_send(message) : nullptr;
  }
  std::unique_ptr<DirectTransfer> start_receive(int peer, Bytes room) override {
    return payloads_ ? channel_to(peer).start_receive(room) : nullptr;
  }
  std::size_t fragment_bytes(int /*peer*/, std::size_t /*message*/) const override {
    return PeerChannel::kMaxPayload;
  }
  bool try_send(int peer, const Packet& packet) override {
    return channel_to(peer).try_send(packet);
  }
  std::optional<Packet> peek(int peer) override;
  void pop(int peer) override { by_rank_[peer].load()->pop(); }
  EventCount& event_count() override { return shared_.event_count; }
  void prepare_to_sleep() override { transport_.prepare_to_sleep(); }

  /// Waits until the peers have what was sent. An interrupt throws.
  void close();

 private:
  PeerChannel& channel_to(int peer);
  void stop_listening();
  void request_service();
  void serve();
  bool serve_all();

  Transport& transport_;
  Connector packets_;
  std::unique_ptr<Connector> payloads_;
  PeerChannel::Shared shared_;
  std::vector<std::atomic<PeerChannel*>> by_rank_;

  /// The transport calls back while it holds its own lock, so this one is never held around a call
  /// to it.
  std::mutex mutex_;
  std::condition_variable wanted_changed_;
  bool wanted_ = false;
  bool stopping_ = false;
  std::map<int, PeerChannel> channels_;
  std::thread thread_;
};

}  // namespace rankwise::backends::network
