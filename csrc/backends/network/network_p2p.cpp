#include "backends/network/network_p2p.h"

#include <algorithm>

namespace rankwise::backends::network {

NetworkP2P::NetworkP2P(const Setup& setup, std::shared_ptr<Transport> transport,
                       EventCount& event_count)
    : monitor_(setup.monitor),
      transport_(*transport),
      event_count_(event_count),
      by_rank_(setup.size),
      connector_(setup, std::move(transport), "mail") {
  connector_.listen([this](int peer) { channel_to(peer); });
}

PeerChannel& NetworkP2P::channel_to(int peer) {
  if (PeerChannel* known = by_rank_[peer].load()) return *known;
  const std::lock_guard lock(mutex_);
  by_rank_[peer] =
      &channels_.try_emplace(peer, peer, connector_, monitor_, event_count_).first->second;
  return *by_rank_[peer];
}

std::optional<Packet> NetworkP2P::peek(int peer) {
  PeerChannel* known = by_rank_[peer].load();
  return known != nullptr ? known->peek() : std::nullopt;
}

void NetworkP2P::close() {
  connector_.stop_listening();
  for (auto& [peer, channel] : channels_) channel.say_goodbye();
  poll_until(Deadline(kFlushTimeout), [this] {
    return std::ranges::none_of(channels_, [this](const auto& entry) {
      return entry.second.is_delivering() && !monitor_.gone(entry.first);
    });
  });
}

}  // namespace rankwise::backends::network
