#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/network/peer_channel.h"

namespace rankwise::backends::network {

/// Mail over the network. Two ranks connect when one of them first sends to the other.
class Post final : public Mail {
 public:
  Post(const Setup& setup, std::shared_ptr<Transport> transport, Bell& bell);
  ~Post() override { dialer_.stop_listening(); }

  std::size_t fragment_bytes(int /*peer*/, std::size_t /*message*/) const override {
    return Correspondent::kMaxPayload;
  }
  bool try_send(int peer, const Record& record) override { return meet(peer).try_send(record); }
  std::optional<Record> peek(int peer) override;
  void pop(int peer) override { by_rank_[peer].load()->pop(); }
  Bell& bell() override { return bell_; }
  void rest() override { transport_.rest(); }

  /// Waits until the peers have what was sent. An interrupt throws.
  void close();

 private:
  Correspondent& meet(int peer);

  Monitor& monitor_;
  Transport& transport_;
  Bell& bell_;
  std::mutex mutex_;
  std::vector<std::atomic<Correspondent*>> by_rank_;
  Dialer dialer_;
  std::map<int, Correspondent> correspondents_;
};

}  // namespace rankwise::backends::network
