#pragma once

#include <cstdint>
#include <optional>

#include "backends/interface/collective.h"
#include "base/event_count.h"
#include "kernels/copy.h"

namespace rankwise::backends {

/// The head of a point-to-point record. Backends carry it without looking inside.
struct Envelope {
  enum Type : std::uint8_t {
    Eager,
    ReadyToSend,
    ClearToSend,
    Data,
    Refusal,
    Credit,
    CreditRequest
  };

  std::int64_t tag = 0;
  std::uint64_t count = 0;
  DType dtype;
  std::uint64_t shape = 0;     ///< As by shape_code().
  std::uint32_t transfer = 0;  ///< Ties an ClearToSend and the Fragments to their ReadyToSend.
  Type type = Eager;
  bool object = false;
  bool gpu = false;  ///< The payload passes from GPU to GPU, and the records carry none.
};

/// Returns a text such as "send(float32[4], dst=1, tag=0)".
std::string describe(bool sends, const Envelope& envelope, int peer);

struct Packet {
  Envelope envelope;
  ConstBytes payload;
  bool shared = false;  ///< Whether the payload lies where another core will write again.

  /// Call it only once: it may spoil the payload.
  void take(std::byte* to, kernels::WriteMode mode = kernels::WriteMode::Cached) const {
    if (!shared) return kernels::copy(to, payload.data(), payload.size(), mode);
    kernels::copy_and_take_ownership(to, const_cast<std::byte*>(payload.data()), payload.size(),
                                     mode);
  }
};

/// Carries records between any two different ranks, in order. No method blocks, and one thread
/// calls at a time, though not the one that runs collectives. Matching is the group's job.
class P2PChannel {
 public:
  /// Any record may carry this much.
  static constexpr std::size_t kMinPayload = std::size_t{8} << 10;

  virtual ~P2PChannel() = default;

  /// What each record should carry of a message of that length.
  virtual std::size_t fragment_bytes(int peer, std::size_t message) const = 0;

  /// Copies the record, or returns false if there is no room until the peer has popped some.
  virtual bool try_send(int peer, const Packet& packet) = 0;

  /// The peer's oldest record. Its payload stays valid until pop().
  virtual std::optional<Packet> peek(int peer) = 0;
  virtual void pop(int peer) = 0;

  /// Rung when a record arrives or room is made. Any thread may use it.
  virtual EventCount& event_count() = 0;

  /// Call it before sleeping on the bell. Any thread may.
  virtual void prepare_to_sleep() {}
};

}  // namespace rankwise::backends
