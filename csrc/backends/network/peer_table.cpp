#include "backends/network/peer_table.h"

#include <thread>
#include <utility>

namespace rankwise::backends::network {
namespace {

std::vector<PendingRank> indirectly(int peer) { return {{peer, std::nullopt, true}}; }

}  // namespace

PeerTable::PeerTable(const Setup& setup, std::shared_ptr<Transport> transport)
    : rank_(setup.rank),
      size_(setup.size),
      monitor_(setup.monitor),
      connector_(setup, std::move(transport), "collectives"),
      call_{.dtype = {}, .kind = Signature::kSetUp} {
  connector_.listen();
}

void PeerTable::begin(const Signature& call) {
  using enum OpKind;
  const auto kind = static_cast<OpKind>(call.kind);
  const bool has_objects = kind == BroadcastObject || kind == AllGatherObject ||
                           kind == GatherObject || kind == ScatterObject;
  call_ = call;
  content_ = has_objects || call.kind >= Signature::kRefused ? Content::Other : Content::Array;
}

void PeerTable::connect(std::vector<int> peers) {
  std::erase_if(peers, [this](int peer) { return connections_.contains(peer); });
  if (peers.empty()) return;
  Stall stall;
  auto made = connector_.connect(
      peers, [&](int peer) { monitor_.stalled(stall, call_, [&] { return indirectly(peer); }); });
  for (std::size_t i = 0; i < peers.size(); ++i) connections_[peers[i]] = std::move(made[i]);
}

void PeerTable::send(int peer, Channel channel, ConstBytes bytes) {
  if (!bytes.empty()) started_.push_back({peer, connection(peer).send(channel, bytes, content_)});
}

void PeerTable::receive(int peer, Channel channel, Bytes room) {
  if (!room.empty()) started_.push_back({peer, connection(peer).receive(channel, room)});
}

void PeerTable::wait_until(std::uint64_t mark) {
  for (; finished_ < mark; ++finished_) {
    await(started_.front().peer, *started_.front().request);
    started_.pop_front();
  }
}

void PeerTable::await(int peer, Request& request) {
  Stall stall;

  // A peer that leaves delivers what it has sent before the group learns that it is gone.
  const auto absent = [&] {
    return monitor_.gone(peer) && request.settle() ? std::vector<PendingRank>{} : indirectly(peer);
  };
  for (Request::State state{}; (state = request.wait()) != Request::Done;) {
    if (state == Request::Broken) {
      await_explanation([&] { monitor_.stalled(stall, call_, absent); });
      if (!monitor_.gone(peer))
        monitor_.connection_failed(peer, Failure::PeerLost, "lost its connection with",
                                   connection(peer).error_text());
    }
    monitor_.stalled(stall, call_, absent);
  }
}

void PeerTable::close() {
  if (std::exchange(closed_, true)) return;
  const auto abort_all = [this] {
    for (const auto& [peer, connection] : connections_) connection->abort();
    started_.clear();
  };
  try {
    std::vector<Started> flushes;
    for (const auto& [peer, connection] : connections_) {
      if (!monitor_.gone(peer)) flushes.push_back({peer, connection->flush()});
    }
    const Deadline deadline(kFlushTimeout);
    for (const auto& [peer, flush] : flushes) {
      while (!monitor_.gone(peer) && !deadline.passed() && flush->wait() == Request::Pending) {
        check_interrupt();
      }
    }
  } catch (...) {
    abort_all();
    throw;
  }
  abort_all();
}

}  // namespace rankwise::backends::network
