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
/// its call's signature, then waits for everyone else's. That is the same for every call, so ranks
/// that disagree find out instead of hanging.
///
/// Headers and buffers are double-buffered. Slots are valid until this rank enters the step that
/// follows its next claim(). No rank writes them again before it has seen that step from everyone,
/// so a slot may have another writer each time.
class StepBarrier {
 public:
  static constexpr std::size_t kBufferBytes = std::size_t{512} << 10;

  struct alignas(kLine) Header {
    std::atomic<std::uint64_t> step;
    Signature signature;
    /// Tiny payloads travel with the flag.
    std::array<std::byte, 2 * kLine - sizeof step - sizeof signature> payload;
  };

  /// What all ranks have mapped. It starts out as zeros.
  struct Memory {
    Header* headers;             ///< Two for each rank.
    CombiningTree::Node* nodes;  ///< As many as nodes_for() says.
    Slots buffers;               ///< Twice kBufferBytes for each rank.
    EventCount& event_count;
  };

  /// `localities` has an entry for each rank.
  StepBarrier(int rank, std::span<const detail::Locality> localities, const Memory& memory,
              Monitor& monitor, WaitMode wait_mode);

  int rank() const { return rank_; }
  int size() const { return size_; }
  WaitMode wait_mode() const { return wait_mode_; }
  TimestampHook& timestamp_hook() { return timestamp_hook_; }
  /// Room for one pointer for each rank, so that a reduction need not allocate.
  std::span<const std::byte*> scratch() { return scratch_; }

  /// Returns room for `bytes` on each rank, to fill before the next step. All ranks must claim the
  /// same.
  ///
  /// Each slot then passes to the rank before its writer. If that rank has read it, the lines are
  /// already in its cache, and it writes them several times faster than their last writer would.
  /// Among more than two ranks on several NUMA nodes, each keeps the slot that lies on its node.
  Slots claim(std::size_t bytes) {
    if (bytes <= sizeof(Header::payload)) {
      header_bytes_ = offsetof(Header, payload) + bytes;
      return {header(0, step_ + 1).payload.data(), 2 * sizeof(Header), size_};
    }
    Slots& buffer = buffers_[claims_++ & 1];
    const Slots slots = buffer;
    if (passes_slots_ && ++buffer.shift == size_) buffer.shift = 0;
    return slots;
  }

  /// As claim(), but the slots last for any number of steps, and they do not pass to other ranks.
  Slots claim_buffer() { return buffers_[claims_++ & 1]; }

  void step(const Signature& call) {
    publish(call);
    await(call);
  }

  /// The two halves of a step, for doing local work in between.
  void publish(const Signature& call) {
    raise_flag(call);
    if (size_ <= kMostFlat) return event_count_.notify();
    if (climb(call, {}, 0)) end_tree();
  }

  void await(const Signature& call) {
    // The first flag is fetched while the clock is read.
    if (size_ <= kMostFlat) __builtin_prefetch(&header(rank_ == 0 ? size_ - 1 : 0, step_));
    timestamp_hook_.stamp();
    if (size_ > kMostFlat && await_tree(call) && tree_.agreed(step_)) return;
    if (!read_all(call)) compare_all();
  }

  /// Waits for something else than a step, until `done()`. That needs `peer`.
  void poll_for(int peer, const Signature& call, const std::function<bool()>& done);

  /// Whether step_reducing() serves a reduction of that many bytes.
  bool reduces_in_tree(std::size_t bytes) const {
    return size_ > kMostFlat && bytes <= CombiningTree::kMaxValueBytes;
  }

  /// A step in which the last rank to arrive reduces everyone's `inputs`, which are from claim().
  /// Returns the result, or null if each rank must compute it after all.
  const std::byte* step_reducing(const Collective& call, const Slots& inputs);

 private:
  /// Up to this many ranks, each reads the flags of all the others. Those cache misses overlap,
  /// whereas the tree's come one after another.
  static constexpr int kMostFlat = 16;

  void raise_flag(const Signature& call) {
    Header& mine = header(rank_, ++step_);
    mine.signature = call;
    mine.step.store(step_, std::memory_order_release);
  }

  /// Waits for the step to end, and returns whether the signatures are equal.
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

  bool climb(const Signature& call, const Slots& values, std::size_t bytes);
  void end_tree();
  /// Waits until all have arrived. Returns false if the tree has not said so.
  bool await_tree(const Signature& call);

  Header& header(int rank, std::uint64_t step) const {
    return headers_[2 * static_cast<std::size_t>(rank) + (step & 1)];
  }
  bool arrived(int rank) const {
    return header(rank, step_).step.load(std::memory_order_acquire) == step_;
  }

  /// As arrived(), but it prefetches the payload's lines, so that their misses overlap the flag's.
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
  WaitMode wait_mode_;
  bool passes_slots_;
  std::uint64_t step_ = 0;
  std::uint64_t claims_ = 0;
  std::size_t header_bytes_ = 0;  ///< How much of the header this step uses, if it has a payload.
  Header* headers_;
  CombiningTree tree_;
  std::array<Slots, 2> buffers_;
  EventCount& event_count_;
  Monitor& monitor_;
  TimestampHook timestamp_hook_;
  std::vector<const std::byte*> scratch_;
};

}  // namespace rankwise::backends::shm
