#include "backends/network/peer_table.h"

#include <thread>
#include <utility>

namespace rankwise::backends::network {
namespace {

std::vector<Absentee> relay(int peer) { return {{peer, std::nullopt, true}}; }

}  // namespace

Mesh::Mesh(const Setup& setup, std::shared_ptr<Transport> transport)
    : rank_(setup.rank),
      size_(setup.size),
      monitor_(setup.monitor),
      dialer_(setup, std::move(transport), "collectives"),
      call_{.dtype = {}, .kind = Signature::kSetUp} {
  dialer_.listen();
}

void Mesh::reach(std::vector<int> peers) {
  std::erase_if(peers, [this](int peer) { return wires_.contains(peer); });
  if (peers.empty()) return;
  Stall stall;
  auto made = dialer_.dial(
      peers, [&](int peer) { monitor_.stalled(stall, call_, [&] { return relay(peer); }); });
  for (std::size_t i = 0; i < peers.size(); ++i) wires_[peers[i]] = std::move(made[i]);
}

void Mesh::send(int peer, Channel channel, ConstBytes bytes) {
  if (!bytes.empty()) started_.push_back({peer, wire(peer).send(channel, bytes)});
}

void Mesh::receive(int peer, Channel channel, Bytes room) {
  if (!room.empty()) started_.push_back({peer, wire(peer).receive(channel, room)});
}

void Mesh::wait_until(std::uint64_t mark) {
  for (; finished_ < mark; ++finished_) {
    await(started_.front().peer, *started_.front().request);
    started_.pop_front();
  }
}

void Mesh::await(int peer, Request& request) {
  Stall stall;
  std::optional<Deadline> unexplained;
  // A peer that leaves delivers what it has sent before the group hears that it is gone.
  const auto absent = [&] {
    return monitor_.gone(peer) && request.settle() ? std::vector<Absentee>{} : relay(peer);
  };
  for (Request::State state{}; (state = request.wait()) != Request::Done;) {
    if (state == Request::Broken) {
      if (!unexplained) unexplained.emplace(kExplanationTime);
      if (unexplained->passed() && !monitor_.gone(peer)) {
        monitor_.cut_off(peer, Failure::PeerLost, "lost its connection with", wire(peer).trouble());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    monitor_.stalled(stall, call_, absent);
  }
}

void Mesh::close() {
  if (std::exchange(closed_, true)) return;
  const auto cut_all = [this] {
    for (const auto& [peer, wire] : wires_) wire->cut();
    started_.clear();
  };
  try {
    std::vector<Started> flushes;
    for (const auto& [peer, wire] : wires_) {
      if (!monitor_.gone(peer)) flushes.push_back({peer, wire->flush()});
    }
    const Deadline deadline(kFarewellTime);
    for (const auto& [peer, flush] : flushes) {
      while (!monitor_.gone(peer) && !deadline.passed() && flush->wait() == Request::Pending) {
        check_interrupt();
      }
    }
  } catch (...) {
    cut_all();
    throw;
  }
  cut_all();
}

}  // namespace rankwise::backends::network
