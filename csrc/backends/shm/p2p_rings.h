#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "backends/interface/p2p_channel.h"
#include "backends/shm/shared_arrays.h"

namespace rankwise::backends::shm {

/// The P2PChannel inside a host. Each ordered pair of ranks has a channel with one writer and one
/// reader: a ring of slots for the envelopes, and a ring of bytes for payloads too long for a slot.
class P2PRings final : public P2PChannel {
 public:
  /// The memory that one rank needs for its event count and for the channels towards it.
  static std::size_t bytes_per_rank(int size);

  P2PRings(int rank, int size, Slots memory, const SharedArrays& arrays);

  /// A handshake would cost as much as copying this.
  std::size_t eager_bytes(int /*peer*/) const override {
    return std::max(ring_bytes_ / 4, kMinPayload);
  }
  /// The sender's copy and the receiver's overlap only if there are several fragments.
  std::size_t fragment_bytes(int /*peer*/, std::size_t message) const override {
    return std::max(std::min(message / 8 / kLine * kLine, ring_bytes_ / 4), kMinPayload);
  }
  std::unique_ptr<Loan> lend(int peer, ConstBytes payload) override;
  bool borrow(int peer, std::uint64_t loan, Bytes room) override;
  bool try_send(int peer, const Packet& packet) override;
  std::optional<Packet> peek(int peer) override;
  void pop(int peer) override;
  EventCount& event_count() override { return event_count_of(rank_); }

 private:
  static constexpr std::size_t kSlots = 32;

  struct alignas(kLine) Slot {
    std::atomic<std::uint64_t> number;  ///< The number of the packet in it, from 1.
    Envelope envelope;
    std::uint32_t size;
    std::uint32_t offset;  ///< Where the payload lies in the byte ring.
    std::array<std::byte, 72> payload;
  };

  /// The byte ring follows it.
  struct Channel {
    alignas(kLine) std::atomic<std::uint64_t> popped;
    Revocation revocation;
    std::array<Slot, kSlots> slots;

    std::byte* ring() { return reinterpret_cast<std::byte*>(this + 1); }
  };

  /// This rank's private view of its two channels with one peer. Ring positions only grow.
  struct Cursor {
    std::uint64_t received = 0;
    std::uint64_t sent = 0;
    std::uint64_t popped = 0;  ///< A cached copy, since reading the real one costs a miss.
    std::uint64_t ring_end = 0;
    std::array<std::uint64_t, kSlots> ring_starts{};
  };

  static std::size_t ring_bytes(int size);

  EventCount& event_count_of(int rank) const {
    return *reinterpret_cast<EventCount*>(memory_.of(rank));
  }
  Channel& channel(int from, int to) const;

  int rank_;
  std::size_t ring_bytes_;
  Slots memory_;
  const SharedArrays& arrays_;
  std::vector<Cursor> cursors_;
};

}  // namespace rankwise::backends::shm
