#include "backends/network/network_p2p.h"

#include <algorithm>

#include "base/process.h"

namespace rankwise::backends::network {

NetworkP2P::NetworkP2P(const Setup& setup, const std::shared_ptr<Transport>& transport,
                       EventCount& event_count)
    : transport_(*transport),
      packets_(setup, transport, "packets"),
      payloads_(transport->is_direct() ? std::make_unique<Connector>(setup, transport, "payloads")
                                       : nullptr),
      shared_{setup.monitor, event_count, packets_, payloads_.get(), [this] { request_service(); }},
      by_rank_(setup.size) {
  const auto on_request = [this](int peer) {
    channel_to(peer);
    request_service();
  };
  if (payloads_) payloads_->listen(on_request);
  packets_.listen(on_request);
}

NetworkP2P::~NetworkP2P() {
  stop_listening();
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  wanted_changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void NetworkP2P::stop_listening() {
  packets_.stop_listening();
  if (payloads_) payloads_->stop_listening();
}

PeerChannel& NetworkP2P::channel_to(int peer) {
  if (PeerChannel* known = by_rank_[peer].load()) return *known;
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable()) thread_ = start_thread("rankwise-peers", [this] { serve(); });
  by_rank_[peer] = &channels_.try_emplace(peer, peer, shared_).first->second;
  wanted_ = true;
  wanted_changed_.notify_one();
  return *by_rank_[peer];
}

std::optional<Packet> NetworkP2P::peek(int peer) {
  PeerChannel* known = by_rank_[peer].load();
  return known != nullptr ? known->peek() : std::nullopt;
}

void NetworkP2P::request_service() {
  const std::lock_guard lock(mutex_);
  wanted_ = true;
  wanted_changed_.notify_one();
}

/// Returns whether any channel must be served again soon.
bool NetworkP2P::serve_all() {
  bool again = false;
  for (int peer = 0; peer < std::ssize(by_rank_); ++peer) {
    try {
      if (PeerChannel* channel = by_rank_[peer].load()) again |= channel->serve();
    } catch (const std::exception&) {
      shared_.monitor.connection_failed(peer, Failure::Other, "cannot exchange messages with",
                                        Failure::current().message);
    }
  }
  return again;
}

void NetworkP2P::serve() {
  const auto is_wanted = [this] { return wanted_ || stopping_; };
  for (Backoff backoff;;) {
    const bool again = serve_all();
    transport_.prepare_to_sleep();
    std::unique_lock lock(mutex_);
    if (again) {
      wanted_changed_.wait_for(lock, backoff.next(), is_wanted);
    } else {
      wanted_changed_.wait(lock, is_wanted);
    }
    if (stopping_) return;
    if (std::exchange(wanted_, false)) backoff = {};
  }
}

void NetworkP2P::close() {
  stop_listening();
  for (auto& [peer, channel] : channels_) channel.say_goodbye();
  poll_until(Deadline(kFlushTimeout), [this] {
    const bool delivers = std::ranges::any_of(channels_, [this](const auto& entry) {
      return entry.second.is_delivering() && !shared_.monitor.gone(entry.first);
    });
    transport_.prepare_to_sleep();
    return !delivers;
  });
}

}  // namespace rankwise::backends::network
