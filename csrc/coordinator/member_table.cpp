#include "coordinator/member_table.h"

#include "net/address.h"

namespace rankwise::coordinator {

void MemberTable::add(int rank, net::Peer& peer, const JoinRequest& request) {
  std::string reached = peer.reached_address();
  if (store_address_.empty() && !net::is_loopback(reached)) store_address_ = reached;
  const int host = host_numbers_.emplace(request.host, host_numbers_.size()).first->second;
  members_[rank] = {&peer,
                    peer.process(),
                    host,
                    request.standby,
                    request.standby_on_all_interfaces,
                    std::move(reached)};
  ranks_[&peer] = rank;
  most_present_ = std::max(most_present_, ranks_.size());
}

void MemberTable::remove(int rank, bool lost) {
  constexpr std::size_t kLeastKept = 32;
  Member& member = members_.at(rank);
  ranks_.erase(std::exchange(member.peer, nullptr));
  member.lost = lost;
  gone_.push_back(rank);
  if (gone_.size() <= std::max(most_present_, kLeastKept)) return;
  members_.erase(gone_.front());
  gone_.pop_front();
}

net::Peer* MemberTable::peer(int rank) const {
  const auto found = members_.find(rank);
  return found != members_.end() ? found->second.peer : nullptr;
}

std::optional<int> MemberTable::rank_of(const net::Peer& peer) const {
  const auto found = ranks_.find(&peer);
  return found != ranks_.end() ? std::optional(found->second) : std::nullopt;
}

View MemberTable::view_of(std::uint32_t epoch, const std::vector<int>& ranks) const {
  std::vector<int> hosts;
  hosts.reserve(ranks.size());
  for (const int rank : ranks) hosts.push_back(at(rank).host);
  return View::of(epoch, ranks, hosts);
}

Contacts MemberTable::contacts() const {
  Contacts contacts;
  for (const auto& [rank, member] : members_) {
    if (member.peer == nullptr) continue;
    net::Endpoint& standby = contacts.by_rank[rank] = member.standby;
    // On the store's host, the store's name often leads to loopback.
    if (member.standby_on_all_interfaces && standby.is_loopback() && !store_address_.empty()) {
      standby.host = store_address_;
    }
  }
  return contacts;
}

void MemberTable::send(int rank, const Event& event) const {
  if (net::Peer* const receiver = peer(rank)) {
    receiver->notify(std::make_shared<const std::string>(encode(std::vector{event})));
  }
}

void MemberTable::send_to_all(const std::vector<Event>& events) const {
  const auto payload = std::make_shared<const std::string>(encode(events));
  for (const auto& [rank, member] : members_) {
    if (member.peer != nullptr && rank != host_rank_) member.peer->notify(payload);
  }
  // The coordinator's own rank comes last, since it may exit on this news before others have it.
  if (net::Peer* const host = peer(host_rank_.value_or(-1))) host->notify(payload);
}

}  // namespace rankwise::coordinator
