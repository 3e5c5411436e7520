#include "coordinator/death_probes.h"

#include <algorithm>
#include <cerrno>

namespace rankwise::coordinator {

void DeathProbes::start(int rank, net::Endpoint standby, const Deadline& deadline) {
  probes_.insert_or_assign(rank, Probe{std::move(standby), deadline});
  timer_.start(Seconds{0});
}

std::vector<int> DeathProbes::ranks() const {
  std::vector<int> all;
  all.reserve(probes_.size());
  for (const auto& [rank, probe] : probes_) all.push_back(rank);
  return all;
}

bool DeathProbes::advance(Probe& probe, int& room) {
  std::optional<int> result;
  if (!probe.socket) {
    if (room <= 0 || !probe.next_attempt.passed()) return false;
    --room;
    try {
      if (const int error = net::begin_connecting(probe.standby, probe.socket)) result = error;
    } catch (const Error&) {
      result = EMFILE;
    }
  }
  if (!result) result = net::connect_result(probe.socket);
  if (!result) return false;
  probe.socket = {};
  probe.next_attempt = Deadline(probe.pause);
  probe.pause = std::min<Seconds>(probe.pause * 1.5, probe.deadline.timeout() / 8);
  return *result == ECONNREFUSED;
}

void DeathProbes::sweep() {
  constexpr int kMostSockets = 128;
  int room = kMostSockets;
  for (const auto& [rank, probe] : probes_) room -= probe.socket ? 1 : 0;
  std::vector<int> dead;
  bool any_ended = false;
  for (auto next = probes_.begin(); next != probes_.end();) {
    const bool expired = next->second.deadline.passed();
    const bool refused = !expired && advance(next->second, room);
    if (refused) dead.push_back(next->first);
    any_ended |= expired || refused;
    next = expired || refused ? probes_.erase(next) : std::next(next);
  }
  if (!probes_.empty()) timer_.start(Seconds{0.001});
  if (!any_ended) return;
  const auto ended = ended_;  // The call may destroy the original.
  ended(dead);
}

}  // namespace rankwise::coordinator
