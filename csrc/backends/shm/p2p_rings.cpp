#include "backends/shm/p2p_rings.h"

#include <algorithm>
#include <bit>

#include "kernels/copy.h"

namespace rankwise::backends::shm {
namespace {

class ArrayLoan final : public Loan {
 public:
  ArrayLoan(int lender, SharedAddress address, Revocation& revocation)
      : lender_(lender), address_(address), revocation_(&revocation) {}
  ~ArrayLoan() override {
    if (revocation_ != nullptr) revocation_->revoke(lender_);
  }

  std::uint64_t handle() const override { return address_; }
  void finish() override { revocation_ = nullptr; }

 private:
  int lender_;
  SharedAddress address_;
  Revocation* revocation_;
};

}  // namespace

/// About 2 MiB for all the rings towards one rank.
std::size_t P2PRings::ring_bytes(int size) {
  const std::size_t share = std::bit_floor((std::size_t{2} << 20) / size);
  return std::clamp(share, 2 * kMinPayload, std::size_t{256} << 10);
}

std::size_t P2PRings::bytes_per_rank(int size) {
  static_assert(sizeof(Slot) == kLine);
  return kLine + (size - 1) * (sizeof(Channel) + ring_bytes(size));
}

P2PRings::P2PRings(int rank, int size, Slots memory, const SharedArrays& arrays)
    : rank_(rank),
      ring_bytes_(ring_bytes(size)),
      memory_(memory),
      arrays_(arrays),
      cursors_(size) {}

P2PRings::Channel& P2PRings::channel(int from, int to) const {
  const std::size_t index = from < to ? from : from - 1;
  return *reinterpret_cast<Channel*>(memory_.of(to) + kLine +
                                     index * (sizeof(Channel) + ring_bytes_));
}

std::unique_ptr<Loan> P2PRings::lend(int peer, ConstBytes payload) {
  if (!arrays_.in_use() || payload.size() < kMinDirectBytes) return nullptr;
  const SharedAddress address = arrays_.address_of(payload);
  if (address == 0) return nullptr;
  return std::make_unique<ArrayLoan>(rank_, address, channel(rank_, peer).revocation);
}

bool P2PRings::borrow(int peer, std::uint64_t loan, Bytes room) {
  const auto payload = arrays_.resolve(loan);
  if (!payload) return false;
  kernels::copy(room.data(), payload.get(), room.size(),
                kernels::write_mode_for(2 * room.size(), 2));
  return channel(peer, rank_).revocation.check() < 0;
}

bool P2PRings::try_send(int peer, const Packet& packet) {
  Cursor& cursor = cursors_[peer];
  Channel& out = channel(rank_, peer);
  const std::size_t size = packet.payload.size();
  const std::size_t room = size > sizeof(Slot::payload) ? (size + kLine - 1) / kLine * kLine : 0;
  // A payload never wraps: it skips the end of the ring instead.
  std::uint64_t start = cursor.ring_end;
  const std::size_t before_end = ring_bytes_ - (start & (ring_bytes_ - 1));
  if (room > before_end) start += before_end;

  const auto fits = [&] {
    if (cursor.popped == cursor.sent) return true;
    return cursor.sent - cursor.popped < kSlots &&
           start + room - cursor.ring_starts[cursor.popped % kSlots] <= ring_bytes_;
  };
  if (!fits()) {
    cursor.popped = out.popped.load(std::memory_order_acquire);
    if (!fits()) return false;
  }

  Slot& slot = out.slots[cursor.sent % kSlots];
  const auto offset = static_cast<std::uint32_t>(start & (ring_bytes_ - 1));
  kernels::copy_and_demote(room > 0 ? out.ring() + offset : slot.payload.data(),
                           packet.payload.data(), size);
  slot.envelope = packet.envelope;
  slot.size = static_cast<std::uint32_t>(size);
  slot.offset = offset;
  cursor.ring_starts[cursor.sent % kSlots] = start;
  cursor.ring_end = start + room;
  slot.number.store(++cursor.sent, std::memory_order_release);
  event_count_of(peer).notify();
  return true;
}

std::optional<Packet> P2PRings::peek(int peer) {
  const std::uint64_t received = cursors_[peer].received;
  Channel& in = channel(peer, rank_);
  const Slot& slot = in.slots[received % kSlots];
  __builtin_prefetch(&slot.payload.back());  // This lets the misses of its two lines overlap.
  if (slot.number.load(std::memory_order_acquire) != received + 1) return std::nullopt;
  const bool in_ring = slot.size > sizeof slot.payload;
  return Packet{
      slot.envelope, {in_ring ? in.ring() + slot.offset : slot.payload.data(), slot.size}, in_ring};
}

void P2PRings::pop(int peer) {
  channel(peer, rank_).popped.store(++cursors_[peer].received, std::memory_order_release);
  event_count_of(peer).notify();
}

}  // namespace rankwise::backends::shm
