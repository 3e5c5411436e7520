#include "backends/network/large_collectives.h"

#include <bit>

namespace rankwise::backends::network {
namespace {

/// The longest message. A timeout counts from the last one that arrived.
constexpr std::size_t kMaxPieceBytes = std::size_t{8} << 20;
/// What a rank that passes a broadcast on receives before it does.
constexpr std::size_t kRelayBytes = std::size_t{256} << 10;
/// A reduction has two rounds in flight, each of about this much from all peers together.
constexpr std::size_t kRoundBytes = std::size_t{1} << 20;
constexpr std::size_t kMinSliceBytes = std::size_t{16} << 10;

/// A multiple of every element that can be reduced.
std::size_t whole_lines(std::size_t bytes) {
  return (bytes + kernels::kCacheLine - 1) / kernels::kCacheLine * kernels::kCacheLine;
}

void copy_own(Bytes to, ConstBytes from) {
  if (to.data() != from.data()) kernels::copy(to.data(), from.data(), to.size());
}

std::vector<int> others(const PeerTable& peer_table) {
  std::vector<int> peers;
  for (int distance = 1; distance < peer_table.size(); ++distance)
    peers.push_back(peer_table.after(distance));
  return peers;
}

}  // namespace

void LargeCollectives::run(const Collective& call) {
  if (call.reduces()) return reduce(call);
  call.kind == OpKind::Broadcast ? broadcast(call) : exchange(call);
}

/// Down a binomial tree, or along a chain once there are pieces enough to keep every link busy.
void LargeCollectives::broadcast(const Collective& call) {
  const int ranks = peer_table_.size();
  const int place = (peer_table_.rank() - call.root + ranks) % ranks;
  const std::size_t piece = ranks > 2 ? kRelayBytes : kMaxPieceBytes;
  const std::size_t pieces = (call.bytes + piece - 1) / piece;
  const bool chain = pieces + ranks - 2 <= pieces * std::bit_width(ranks - 1U);

  const int step = chain ? 1 : place & -place;
  const int parent = peer_table_.after(-step);
  std::vector<int> children;
  const auto widest = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks)));
  for (int gap = chain ? 1 : place == 0 ? widest : step / 2; gap > 0; gap /= 2) {
    if (place + gap < ranks) children.push_back(peer_table_.after(gap));
  }
  std::vector<int> peers = children;
  if (place > 0) peers.push_back(parent);
  peer_table_.connect(peers);

  const Bytes output = call.from(call.root);
  const ConstBytes data = place == 0 ? call.to(0) : output;
  const auto expect = [&](std::size_t at) {
    if (place > 0) peer_table_.receive(parent, PeerTable::Parts, window(output, at, piece));
  };
  expect(0);
  for (std::size_t at = 0; at < call.bytes; at += piece) {
    const std::uint64_t arrived = peer_table_.mark();
    expect(at + piece);
    if (place > 0) peer_table_.wait_until(arrived);
    for (const int child : children)
      peer_table_.send(child, PeerTable::Parts, window(data, at, piece));
    if (place == 0) peer_table_.wait_until(arrived);
  }
  if (place == 0) copy_own(output, data);
  peer_table_.wait_all();
}

/// Every part goes directly to its receivers. Each rank starts with a different peer.
void LargeCollectives::exchange(const Collective& call) {
  const int me = peer_table_.rank();
  const auto to = [&](int peer) { return call.passes(me, peer) ? call.to(peer) : ConstBytes{}; };
  const auto from = [&](int peer) { return call.passes(peer, me) ? call.from(peer) : Bytes{}; };
  std::vector<int> peers = others(peer_table_);
  std::erase_if(peers, [&](int peer) { return to(peer).empty() && from(peer).empty(); });
  peer_table_.connect(peers);

  for (std::size_t at = 0; at < call.bytes; at += kMaxPieceBytes) {
    const std::uint64_t earlier = peer_table_.mark();
    for (const int peer : peers) {
      peer_table_.receive(peer, PeerTable::Parts, window(from(peer), at, kMaxPieceBytes));
    }
    for (const int peer : peers) {
      peer_table_.send(peer, PeerTable::Parts, window(to(peer), at, kMaxPieceBytes));
    }
    copy_own(window(from(me), at, kMaxPieceBytes), window(to(me), at, kMaxPieceBytes));
    peer_table_.wait_until(earlier);
  }
  peer_table_.wait_all();
}

/// Each rank owns a share. It receives everyone's copy of that, a slice in each round, and reduces
/// them in rank order while the next round arrives. Unless the call scatters, it then sends the
/// result to the receivers. In place, that overwrites only what the owner has already received.
void LargeCollectives::reduce(const Collective& call) {
  const int me = peer_table_.rank();
  const int ranks = peer_table_.size();
  const bool scatters = call.kind == OpKind::ReduceScatter;
  const std::size_t share =
      scatters ? call.bytes : std::max(whole_lines((call.bytes - 1) / ranks + 1), kMinSliceBytes);
  const std::size_t slice =
      std::min(share, std::max(whole_lines(kRoundBytes / std::max(ranks - 1, 1)), kMinSliceBytes));
  const auto input = [&](int owner, std::size_t at) {
    return window(scatters ? call.to(owner) : window(call.to(owner), owner * share, share), at,
                  slice);
  };
  const auto output = [&](int owner, std::size_t at) {
    const std::size_t start = scatters ? 0 : owner * share;
    const std::size_t size = input(owner, at).size();
    return size > 0 ? Bytes{call.output + start + at, size} : Bytes{};
  };

  std::vector<int> peers = others(peer_table_);
  const bool owns = !input(me, 0).empty();
  std::erase_if(peers, [&](int peer) { return !owns && input(peer, 0).empty(); });
  peer_table_.connect(peers);
  // This rank's own place holds a result that it is not to keep.
  std::byte* scratch = owns ? scratch_.hold(2 * slice * ranks) : nullptr;
  const auto place = [&](int rank, std::size_t at) {
    const std::size_t size = input(me, at).size();
    return size > 0 ? Bytes{scratch + (at / slice % 2 * ranks + rank) * slice, size} : Bytes{};
  };
  const auto start_round = [&](std::size_t at) {
    for (const int peer : peers) peer_table_.receive(peer, PeerTable::Parts, place(peer, at));
    for (const int peer : peers) peer_table_.send(peer, PeerTable::Parts, input(peer, at));
    return peer_table_.mark();
  };

  sources_.resize(ranks);
  std::uint64_t arrived = start_round(0);
  for (std::size_t at = 0; at < share; at += slice) {
    const std::uint64_t next = start_round(at + slice);
    // This also covers the results of two rounds ago, whose place is used again now.
    peer_table_.wait_until(std::exchange(arrived, next));
    const bool keeps = call.is_receiver(me);
    for (const int peer : peers) {
      if (keeps && !scatters) peer_table_.receive(peer, PeerTable::Results, output(peer, at));
    }
    const Bytes result = keeps ? output(me, at) : place(me, at);
    for (int rank = 0; rank < ranks; ++rank) sources_[rank] = place(rank, at).data();
    sources_[me] = input(me, at).data();
    call.arithmetic.apply(sources_, result);
    for (const int peer : peers) {
      if (call.is_receiver(peer) && !scatters) peer_table_.send(peer, PeerTable::Results, result);
    }
  }
  peer_table_.wait_all();
}

}  // namespace rankwise::backends::network
