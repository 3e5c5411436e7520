#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/network/peer_channel.h"

namespace rankwise::backends::network {

/// P2PChannel over the network. Two ranks connect when one of them first sends to the other.
class NetworkP2P final : public P2PChannel {
 public:
  NetworkP2P(const Setup& setup, std::shared_ptr<Transport> transport, EventCount& event_count);
  ~NetworkP2P() override { connector_.stop_listening(); }

  std::size_t fragment_bytes(int /*peer*/, std::size_t /*message*/) const override {
    return PeerChannel::kMaxPayload;
  }
  bool try_send(int peer, const Packet& packet) override {
    return channel_to(peer).try_send(packet);
  }
  std::optional<Packet> peek(int peer) override;
  void pop(int peer) override { by_rank_[peer].load()->pop(); }
  EventCount& event_count() override { return event_count_; }
  void prepare_to_sleep() override { transport_.prepare_to_sleep(); }

  /// Waits until the peers have what was sent. An interrupt throws.
  void close();

 private:
  PeerChannel& channel_to(int peer);

  Monitor& monitor_;
  Transport& transport_;
  EventCount& event_count_;
  std::mutex mutex_;
  std::vector<std::atomic<PeerChannel*>> by_rank_;
  Connector connector_;
  std::map<int, PeerChannel> channels_;
};

}  // namespace rankwise::backends::network
