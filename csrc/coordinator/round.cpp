#include "coordinator/round.h"

#include <algorithm>

namespace rankwise::coordinator {

std::set<int> Round::first(int count) {
  std::set<int> participants;
  for (int each = 0; each < count; ++each) participants.insert(participants.end(), each);
  return participants;
}

std::string Round::encode_payloads(bool with_empty) const {
  Writer out;
  for (const auto& [participant, payload] : payloads_) {
    if (with_empty || !payload.empty()) out.put(participant, payload);
  }
  return out.take();
}

void Round::add_waiter(net::Peer& peer, std::uint32_t id, int participant) {
  waiters_.push_back({&peer, id, participant, withdrawals_});
}

void Round::remove_waiters(const net::Peer& peer) {
  std::erase_if(waiters_, [&](const Waiter& waiter) { return waiter.peer == &peer; });
}

void Round::limit(Seconds timeout) {
  if (timeout >= deadline_.left()) return;
  deadline_ = Deadline(timeout);
  timer_.start(deadline_.left());
}

void Round::arrive(int participant, std::string payload) {
  pending_.erase(participant);
  payloads_[participant] = std::move(payload);
  finish_if_complete();
}

void Round::drop(int participant) {
  exclude(participant);
  finish_if_complete();
}

void Round::exclude(int participant) {
  pending_.erase(participant);
  payloads_.erase(participant);
}

void Round::finish_if_complete() const {
  if (!pending_.empty()) return;
  const auto finish = finish_;  // The call destroys the original.
  finish();
}

std::optional<std::vector<int>> Round::withdraw(const net::Peer& peer, std::uint32_t id) {
  const auto waiter = std::ranges::find_if(
      waiters_, [&](const Waiter& each) { return each.peer == &peer && each.id == id; });
  if (waiter == waiters_.end()) return std::nullopt;
  std::vector<int> absent;
  std::vector<int> gave_up;
  for (const int other : pending_) {
    const auto last = last_withdrawal_.find(other);
    const bool came = last != last_withdrawal_.end() && last->second > waiter->earlier_withdrawals;
    (came ? gave_up : absent).push_back(other);
  }
  last_withdrawal_[waiter->participant] = ++withdrawals_;
  pending_.insert(waiter->participant);
  payloads_.erase(waiter->participant);
  waiters_.erase(waiter);
  return absent.empty() ? gave_up : absent;
}

void Round::reply(std::string payload) const {
  const auto shared = std::make_shared<const std::string>(std::move(payload));
  for (const Waiter& waiter : waiters_) waiter.peer->reply(waiter.id, shared);
}

void Round::reject(const Failure& failure) const {
  for (const Waiter& waiter : waiters_) waiter.peer->reject(waiter.id, failure);
}

}  // namespace rankwise::coordinator
