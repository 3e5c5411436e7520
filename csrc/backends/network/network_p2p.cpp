#include "backends/network/network_p2p.h"

#include <algorithm>

namespace rankwise::backends::network {

Post::Post(const Setup& setup, std::shared_ptr<Transport> transport, Bell& bell)
    : monitor_(setup.monitor),
      transport_(*transport),
      bell_(bell),
      by_rank_(setup.size),
      dialer_(setup, std::move(transport), "mail") {
  dialer_.listen([this](int peer) { meet(peer); });
}

Correspondent& Post::meet(int peer) {
  if (Correspondent* known = by_rank_[peer].load()) return *known;
  const std::lock_guard lock(mutex_);
  by_rank_[peer] = &correspondents_.try_emplace(peer, peer, dialer_, monitor_, bell_).first->second;
  return *by_rank_[peer];
}

std::optional<Record> Post::peek(int peer) {
  Correspondent* known = by_rank_[peer].load();
  return known != nullptr ? known->peek() : std::nullopt;
}

void Post::close() {
  dialer_.stop_listening();
  for (auto& [peer, correspondent] : correspondents_) correspondent.say_goodbye();
  poll_until(Deadline(kFarewellTime), [this] {
    return std::ranges::none_of(correspondents_, [this](const auto& entry) {
      return entry.second.is_delivering() && !monitor_.gone(entry.first);
    });
  });
}

}  // namespace rankwise::backends::network
