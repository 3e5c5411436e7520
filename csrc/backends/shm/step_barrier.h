#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "backends/interface/backend.h"
#include "backends/shm/combining_tree.h"
#include "backends/shm/slots.h"

namespace rankwise::backends::shm {

/// Moves all ranks through a common sequence of steps. In a step each rank publishes its flag and
/// its call's signature, then waits for everyone else's. That is the same whatever the call, so
/// ranks that disagree find out instead of hanging.
///
/// Headers and buffers come in pairs, used alternately. A rank may use an area until it takes the
/// step of the next claim. Nobody writes it again before the claim after that, having seen that
/// step from everyone. So a place may change hands from one use to the next.
class StepBarrier {
 public:
  static constexpr std::size_t kBufferBytes = std::size_t{512} << 10;

  struct alignas(kLine) Header {
    std::atomic<std::uint64_t> step;
    Signature signature;
    /// Tiny payloads travel with the flag.
    std::array<std::byte, 2 * kLine - sizeof step - sizeof signature> payload;
  };

  /// `headers` has two per rank, and each of `buffers` twice kBufferBytes.
  StepBarrier(int rank, int size, Monitor& monitor, Header* headers, CombiningTree::Node* nodes,
              Slots buffers, EventCount& event_count, bool oversubscribed)
      : rank_(rank),
        size_(size),
        oversubscribed_(oversubscribed),
        headers_(headers),
        tree_(rank, size, nodes),
        buffers_{buffers, {buffers.first + kBufferBytes, buffers.stride, size_}},
        event_count_(event_count),
        monitor_(monitor),
        scratch_(size) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool oversubscribed() const { return oversubscribed_; }
  TimestampHook& timestamp_hook() { return timestamp_hook_; }
  /// Room for one pointer for each rank, so that a reduction need not allocate.
  std::span<const std::byte*> scratch() { return scratch_; }

  /// Room for `bytes` on each rank, to fill before the next step. All ranks must claim alike.
  ///
  /// Each place then passes to the rank before its writer. If that rank has read it, the lines are
  /// already in its cache, and writing them is several times faster than for their last writer.
  Slots claim(std::size_t bytes) {
    if (bytes <= sizeof(Header::payload)) {
      header_bytes_ = offsetof(Header, payload) + bytes;
      return {header(0, step_ + 1).payload.data(), 2 * sizeof(Header), size_};
    }
    Slots& buffer = buffers_[claims_++ & 1];
    const Slots slots = buffer;
    if (++buffer.shift == size_) buffer.shift = 0;
    return slots;
  }

  /// As claim, but the area lasts for any number of steps, and each rank keeps its place.
  Slots claim_buffer() { return buffers_[claims_++ & 1]; }

  void step(const Signature& call) {
    publish(call);
    await(call);
  }

  /// The two halves of a step, for doing local work in between.
  void publish(const Signature& call) {
    Header& mine = header(rank_, ++step_);
    mine.signature = call;
    mine.step.store(step_, std::memory_order_release);
    if (size_ <= kMostFlat || climb(call)) event_count_.notify();
  }

  void await(const Signature& call) {
    // A first look is under way during the lap.
    if (size_ <= kMostFlat) __builtin_prefetch(&header(rank_ == 0 ? size_ - 1 : 0, step_));
    timestamp_hook_.stamp();
    if (!(size_ <= kMostFlat ? read_all(call) : await_tree(call))) compare_all();
  }

 private:
  /// Up to this many ranks, each reads the flags of all the others. Those misses overlap, whereas
  /// the CombiningTree's follow each other.
  static constexpr int kMostFlat = 16;

  /// These wait for the step to end, and return whether the signatures are equal.
  bool read_all(const Signature& call) {
    bool agreed = true;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (!poll(peer)) wait_for(peer, call);
      agreed &= header(peer, step_).signature == call;
    }
    header_bytes_ = 0;
    return agreed;
  }
  bool await_tree(const Signature& call);

  bool climb(const Signature& call);

  Header& header(int rank, std::uint64_t step) const {
    return headers_[2 * static_cast<std::size_t>(rank) + (step & 1)];
  }
  bool arrived(int rank) const {
    return header(rank, step_).step.load(std::memory_order_acquire) == step_;
  }

  /// As arrived. It asks for the payload's lines too, so that their misses overlap the flag's.
  bool poll(int peer) const {
    const auto* lines = reinterpret_cast<const std::byte*>(&header(peer, step_));
    for (std::size_t at = kernels::kCacheLine; at < header_bytes_; at += kernels::kCacheLine) {
      __builtin_prefetch(lines + at);
    }
    return arrived(peer);
  }

  void wait_for(int peer, const Signature& call);
  std::vector<PendingRank> pending_ranks() const;
  void compare_all() const;

  int rank_;
  int size_;
  bool oversubscribed_;
  std::uint64_t step_ = 0;
  std::uint64_t claims_ = 0;
  std::size_t header_bytes_ = 0;  ///< In use in this step, if it has a payload.
  Header* headers_;
  CombiningTree tree_;
  std::array<Slots, 2> buffers_;
  EventCount& event_count_;
  Monitor& monitor_;
  TimestampHook timestamp_hook_;
  std::vector<const std::byte*> scratch_;
};

}  // namespace rankwise::backends::shm
