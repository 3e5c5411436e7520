#pragma once

#include <memory>
#include <optional>
#include <string>

#include "group/completion.h"
#include "group/p2p/match_queue.h"

namespace rankwise::group {

/// Longer messages wait for their receive, unless the channel to their peer takes more at once.
inline constexpr std::size_t kMaxEagerBytes = backends::P2PChannel::kMinPayload;

inline bool is_send(const Op& op) {
  return op.kind == OpKind::Send || op.kind == OpKind::SendObject;
}

/// What a send says about itself, or what a receive expects.
inline Envelope envelope_of(const Op& op, std::size_t eager_bytes = kMaxEagerBytes) {
  const bool object = op.kind == OpKind::SendObject || op.kind == OpKind::RecvObject;
  const auto envelope = [&](const auto& data) {
    const bool gpu = data.gpu.device >= 0;
    return Envelope{
        .tag = op.tag,
        .count = object ? data.bytes() : data.count,
        .dtype = object ? DType::UInt8 : data.dtype,
        .shape = backends::shape_code(data.shape),
        .type = data.bytes() <= eager_bytes && !gpu ? Envelope::Eager : Envelope::ReadyToSend,
        .object = object,
        .gpu = gpu};
  };
  if (op.kind >= OpKind::RecvV) [[unlikely]] {
    const bool probes = op.kind == OpKind::Probe;
    return {op.tag, probes ? Envelope::kProbe : Envelope::kAnyCount, op.output.dtype};
  }
  return is_send(op) ? envelope(op.input) : envelope(op.output);
}

/// A send, a receive or a probe in flight.
struct Transfer : Completion {
  explicit Transfer(const Op& call)
      : Completion(true), op(call), envelope(envelope_of(call)), peer(call.peer) {}

  bool sends() const { return is_send(op); }
  bool probes() const { return op.kind == OpKind::Probe; }

  /// The bytes of a send. It has none if it only announces a message that passes between GPUs.
  ConstBytes payload() const {
    if (envelope.gpu) return {};
    return {static_cast<const std::byte*>(op.input.data), op.input.bytes()};
  }

  const Op op;
  Envelope envelope;
  int peer;               ///< A receive from any source learns it when it is matched.
  bool blocking = false;  ///< Whether its caller waits for it, and makes no other call meanwhile.
  std::size_t moved = 0;
  std::uint64_t entry = 0;  ///< Its number in the FlightRecorder.

  /// The rest is for a receive or a probe. While it has no message, this is where it waits for one.
  std::optional<PostedQueue::Place> place;
  Envelope matched;
  std::uint64_t arrival = 0;                ///< The matched message's serial number.
  Bytes destination{};                      ///< Where it puts the bytes.
  std::shared_ptr<void> destination_owner;  ///< Set if the library owns that memory.
};

inline Message message_of(int sender, const Envelope& sent) {
  return {sender, sent.count, sent.dtype, sent.object};
}

inline std::string describe(const Transfer& transfer) {
  return describe(transfer.sends(), transfer.envelope, transfer.op.peer);
}

}  // namespace rankwise::group
