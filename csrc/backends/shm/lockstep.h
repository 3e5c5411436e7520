#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "backends/interface/backend.h"

namespace rankwise::backends::shm {

/// Processors fetch cache lines in pairs, so what different ranks write lies this far apart.
inline constexpr std::size_t kLine = 128;

/// One place per rank to publish bytes in.
struct Area {
  std::byte* first;
  std::size_t stride;
  int places;
  int shift = 0;  ///< Rank 0 has this place, and the others follow in a ring.

  std::byte* of(int rank) const {
    const int place = rank + shift;
    return first + (place < places ? place : place - places) * stride;
  }
};

/// Moves all ranks through a common sequence of steps. In a step each rank publishes its flag and
/// its call's signature, then waits for everyone else's. That is the same whatever the call, so
/// ranks that disagree find out instead of hanging.
///
/// Headers and buffers come in pairs, used alternately. A rank may use an area until it takes the
/// step of the next claim. Nobody writes it again before the claim after that, having seen that
/// step from everyone. So a place may change hands from one use to the next.
class Lockstep {
 public:
  static constexpr std::size_t kBufferBytes = std::size_t{512} << 10;

  struct alignas(kLine) Header {
    std::atomic<std::uint64_t> step;
    Signature signature;
    std::array<std::byte, kLine - 32> payload;  ///< Tiny payloads travel with the flag.
  };

  /// `headers` has two per rank, and each of `buffers` twice kBufferBytes.
  Lockstep(int rank, int size, Monitor& monitor, Header* headers, Area buffers, Bell& bell,
           bool crowded)
      : rank_(rank),
        size_(size),
        crowded_(crowded),
        headers_(headers),
        buffers_{buffers, {buffers.first + kBufferBytes, buffers.stride, size_}},
        bell_(bell),
        monitor_(monitor) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  Stopwatch& stopwatch() { return stopwatch_; }

  /// Room for `bytes` on each rank, to fill before the next step. All ranks must claim alike.
  ///
  /// Each place then passes to the rank before its writer. If that rank has read it, the lines are
  /// already in its cache, and writing them is several times faster than for their last writer.
  Area claim(std::size_t bytes) {
    if (bytes <= sizeof(Header::payload)) {
      return {header(0, step_ + 1).payload.data(), 2 * sizeof(Header), size_};
    }
    Area& buffer = buffers_[claims_++ & 1];
    const Area area = buffer;
    if (++buffer.shift == size_) buffer.shift = 0;
    return area;
  }

  /// As claim, but the area lasts for any number of steps, and each rank keeps its place.
  Area claim_buffer() { return buffers_[claims_++ & 1]; }

  void step(const Signature& call) {
    publish(call);
    await(call);
  }

  /// The two halves of a step, for doing local work in between.
  void publish(const Signature& call) {
    Header& mine = header(rank_, ++step_);
    mine.signature = call;
    mine.step.store(step_, std::memory_order_release);
    bell_.ring();
  }

  void await(const Signature& call) {
    stopwatch_.lap();
    bool agreed = true;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (!arrived(peer)) wait_for(peer, call);
      agreed &= header(peer, step_).signature == call;
    }
    if (!agreed) report_mismatch();
  }

 private:
  Header& header(int rank, std::uint64_t step) const {
    return headers_[2 * static_cast<std::size_t>(rank) + (step & 1)];
  }
  bool arrived(int rank) const {
    return header(rank, step_).step.load(std::memory_order_acquire) == step_;
  }

  void wait_for(int peer, const Signature& call);
  std::vector<Absentee> absentees() const;
  [[noreturn]] void report_mismatch() const;

  int rank_;
  int size_;
  bool crowded_;
  std::uint64_t step_ = 0;
  std::uint64_t claims_ = 0;
  Header* headers_;
  std::array<Area, 2> buffers_;
  Bell& bell_;
  Monitor& monitor_;
  Stopwatch stopwatch_;
};

}  // namespace rankwise::backends::shm
