#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "backends/interface/mail.h"
#include "group/completion.h"

namespace rankwise::group {

/// Longer messages wait for their receive.
inline constexpr std::size_t kMaxWholeBytes = backends::Mail::kMinPayload;

inline bool is_send(const Op& op) {
  return op.kind == OpKind::Send || op.kind == OpKind::SendObject;
}

/// What a send says about itself, or what a receive expects.
inline backends::Envelope envelope_of(const Op& op) {
  using backends::Envelope;
  const bool object = op.kind == OpKind::SendObject || op.kind == OpKind::RecvObject;
  const ConstBuffer data = is_send(op) ? op.input : ConstBuffer(op.output);
  const bool gpu = data.gpu.device >= 0;
  return {.tag = op.tag,
          .count = object ? data.bytes() : data.count,
          .dtype = object ? DType::UInt8 : data.dtype,
          .type = data.bytes() <= kMaxWholeBytes && !gpu ? Envelope::Whole : Envelope::Offer,
          .object = object,
          .gpu = gpu};
}

/// A send or a receive in flight.
struct Transfer : Completion {
  Transfer(std::weak_ptr<Core> core, const Op& call)
      : Completion(std::move(core), true), op(call), peer(call.peer) {}

  bool sends() const { return is_send(op); }

  /// Whether it only announces a message that passes from GPU to GPU.
  bool on_gpu() const { return (sends() ? op.input.gpu : op.output.gpu).device >= 0; }

  backends::Envelope envelope() const {
    backends::Envelope numbered = envelope_of(op);
    numbered.transfer = id;
    return numbered;
  }

  const Op op;
  int peer;                   ///< A receive from any source learns it when it is matched.
  backends::Bytes landing{};  ///< Where a matched receive puts the bytes.
  std::size_t moved = 0;
  std::uint32_t id = 0;     ///< The sender's number for it.
  std::uint64_t entry = 0;  ///< Its number in the Journal.
};

/// "send(float32[4], dst=1, tag=0)"
std::string describe(bool sends, const backends::Envelope& envelope, int peer);
inline std::string describe(const Transfer& transfer) {
  return describe(transfer.sends(), transfer.envelope(), transfer.op.peer);
}

using TransferPtr = std::shared_ptr<Transfer>;

/// Pairs sends with receives, over a backend's Mail. It never blocks and has no lock.
///
/// A short message is one Whole record. A long one is an Offer; the receiver answers with an Accept
/// once it has a matching receive, and then Fragments follow. So a message that nobody expects yet
/// costs little memory, and cannot hold up those with other tags. A message between GPUs is an
/// Offer of no bytes, so that both ends learn that it fits.
class Matcher {
 public:
  /// Thrown when a message and its receive differ. The receive stays in flight, untouched.
  struct Mismatch {
    int sender;
    backends::Envelope sent;
    backends::Envelope expected;
  };

  Matcher(int rank, int size, backends::Mail& mail) : rank_(rank), mail_(mail), links_(size) {}

  void post(const TransferPtr& transfer);

  enum class Attempt : std::uint8_t { Done, NotYet, NeedsTransfer };

  /// Whether the call is short, and between host memory here and that of one other rank.
  static bool is_simple(const Op& op, int rank) {
    const bool sends = op.kind == OpKind::Send;
    return (sends || op.kind == OpKind::Recv) && op.staging == nullptr && op.peer != rank &&
           op.peer != kAnySource &&
           (sends ? op.input.bytes() : op.output.bytes()) <= kMaxWholeBytes;
  }

  /// Carries out a simple call without a Transfer, if it would overtake nothing.
  Attempt attempt(const Op& op);

  /// Does what can be done without waiting. Returns whether anything happened.
  bool advance();

  /// Moves out the transfers that have succeeded.
  void take_finished(std::vector<TransferPtr>& into);

  std::vector<TransferPtr> in_flight() const;

  /// Drops a transfer in flight. Nothing more may be exchanged with its peer.
  void withdraw(const TransferPtr& transfer);

 private:
  /// A message that came before its receive.
  struct Early {
    backends::Envelope envelope;
    std::vector<std::byte> payload;
    TransferPtr own_send{};  ///< A long message to this very rank, which is copied when matched.
  };

  /// Everything in flight with one peer.
  struct Link {
    std::deque<TransferPtr> unsent;
    std::unordered_map<std::uint32_t, TransferPtr> offered;
    std::deque<TransferPtr> streaming;
    std::deque<std::uint32_t> accepts;
    std::deque<TransferPtr> arriving;  ///< In the order accepted, which is how they are sent.
    std::list<Early> early;
    int expecting = 0;  ///< Receives that name this peer and have no message yet.
    std::uint32_t next_id = 0;
  };

  void post_send(const TransferPtr& send);
  void post_receive(const TransferPtr& receive);
  bool match_early(const TransferPtr& receive, int sender);

  bool push(int peer);
  bool pull(int peer);
  bool wants_mail(const Link& link) const;
  void handle(int peer, const backends::Record& record, const TransferPtr& own_send = {});
  void deliver(const TransferPtr& receive, int sender, const backends::Record& record,
               const TransferPtr& own_send);
  void fill(const TransferPtr& receive, const backends::Record& record);
  int& expecting(const Transfer& receive);

  int rank_;
  backends::Mail& mail_;
  std::vector<Link> links_;
  std::list<TransferPtr> unmatched_;  ///< Receives, in the order posted.
  int expecting_any_ = 0;
  int next_sender_ = 0;  ///< Any-source receives take the senders in turn, so none starves.
  std::size_t early_bytes_ = 0;
  std::vector<TransferPtr> finished_;
};

}  // namespace rankwise::group
