#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "backends/interface/collective.h"
#include "base/event_count.h"
#include "kernels/copy.h"

namespace rankwise::backends {

/// The header of a point-to-point packet. Backends carry it without looking inside.
struct Envelope {
  enum Type : std::uint8_t {
    Eager,
    ReadyToSend,
    ClearToSend,
    Data,
    Refusal,
    Credit,
    CreditRequest,
    Taken  ///< It answers a ReadyToSend whose payload the receiver has read from the sender's
           ///< memory.
  };

  /// These stand for the count of a receive that takes any length, and of a probe.
  static constexpr std::uint64_t kAnyCount = ~std::uint64_t{0};
  static constexpr std::uint64_t kProbe = kAnyCount - 1;

  std::int64_t tag = 0;
  std::uint64_t count = 0;
  DType dtype;
  std::uint64_t shape = 0;     ///< As by shape_code().
  std::uint32_t transfer = 0;  ///< It ties a ClearToSend to its ReadyToSend.
  Type type = Eager;
  bool object = false;
  bool gpu = false;  ///< The payload passes from GPU to GPU, and the packets carry none.
};

/// Returns a text such as "send(float32[4], dst=1, tag=0)".
std::string describe(bool sends, const Envelope& envelope, int peer);

struct Packet {
  Envelope envelope;
  ConstBytes payload;
  bool shared = false;  ///< Whether the payload lies where another core will write again.

  /// Copies the payload out. Call it only once, because it may overwrite the payload.
  void take(std::byte* to, kernels::WriteMode mode = kernels::WriteMode::Cached) const {
    if (!shared) return kernels::copy(to, payload.data(), payload.size(), mode);
    kernels::copy_and_take_ownership(to, const_cast<std::byte*>(payload.data()), payload.size(),
                                     mode);
  }
};

/// A long message's payload, on its way straight from the sender's memory into the receiver's.
/// Destroying one that has not finished lets go of that memory, and ends all such transfers with
/// the peer.
class DirectTransfer {
 public:
  virtual ~DirectTransfer() = default;

  /// Makes progress without waiting. Returns the bytes moved so far, which are all of them only
  /// once it has finished. If it never can, the channel fails the group.
  virtual std::size_t poll() = 0;
};

/// Lets one peer read a payload where it lies. Destroying it before finish() makes that read fail.
class Loan {
 public:
  virtual ~Loan() = default;

  /// What the peer passes to P2PChannel::borrow.
  virtual std::uint64_t handle() const = 0;
  /// Call it when the peer has said that it has read the payload.
  virtual void finish() = 0;
};

/// Carries packets between any two different ranks, in order. No method blocks. One thread calls it
/// at a time, and another may run a collective meanwhile. Matching is the group's job.
class P2PChannel {
 public:
  /// Any packet may carry this much.
  static constexpr std::size_t kMinPayload = std::size_t{8} << 10;

  virtual ~P2PChannel() = default;

  /// The longest message to that peer that goes in one packet, without waiting for its receive.
  virtual std::size_t eager_bytes(int /*peer*/) const { return kMinPayload; }

  /// These begin a payload that needs no packets, or return null if it does. The receiver begins
  /// first, and both begin their transfers in the same order.
  virtual std::unique_ptr<DirectTransfer> start_send(int /*peer*/, const Packet& /*message*/) {
    return nullptr;
  }
  virtual std::unique_ptr<DirectTransfer> start_receive(int /*peer*/, Bytes /*room*/) {
    return nullptr;
  }

  /// Returns null unless the peer can read that payload itself.
  virtual std::unique_ptr<Loan> lend(int /*peer*/, ConstBytes /*payload*/) { return nullptr; }
  /// Copies what the peer has lent. Returns false if the peer has failed, and taken it back.
  virtual bool borrow(int /*peer*/, std::uint64_t /*loan*/, Bytes /*room*/) { return false; }

  /// How much each packet should carry of a message of that length.
  virtual std::size_t fragment_bytes(int peer, std::size_t message) const = 0;

  /// Copies the packet, or returns false if there is no room until the peer has popped some.
  virtual bool try_send(int peer, const Packet& packet) = 0;

  /// Returns the peer's oldest packet. Its payload stays valid until pop().
  virtual std::optional<Packet> peek(int peer) = 0;
  virtual void pop(int peer) = 0;

  /// It is notified when a packet arrives, room is made, or a direct transfer ends. Any thread may
  /// use it.
  virtual EventCount& event_count() = 0;

  /// Any thread calls this before it sleeps on the event count.
  virtual void prepare_to_sleep() {}
};

}  // namespace rankwise::backends
