#pragma once

#include <algorithm>
#include <deque>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "group/p2p/direct_transfers.h"

namespace rankwise::group {

// Flow control for short messages, which do not wait for their receives. A sender charges each one
// against a window, and the receiver returns credit as its program takes them.

/// This much can always be sent to a rank that receives nothing.
inline constexpr std::size_t kUnreceivedBytes = std::size_t{32} << 20;
/// A receiver returns credit once it has this much, or when it is asked to.
inline constexpr std::size_t kCreditStep = std::size_t{4} << 20;
inline constexpr std::size_t kWindowBytes = kUnreceivedBytes + kCreditStep;

inline std::size_t charge_for(std::size_t bytes) {
  constexpr std::size_t kPerMessage = 64;
  return bytes + kPerMessage;
}

/// Everything that this rank is sending to one peer. If the P2PChannel has no room for a short
/// send, it is copied to a backlog and counts as finished. A short send without credit waits for
/// credit if it is blocking and the latest, and otherwise for its receive, as a long send does.
class SendQueue {
 public:
  /// Sends that have succeeded are added to `finished`.
  SendQueue(int peer, backends::P2PChannel& p2p, std::vector<TransferPtr>& finished)
      : peer_(peer), channel_(p2p), finished_(finished) {}

  bool has_credit(std::size_t bytes) const {
    return !held_ && charged_ + charge_for(bytes) <= kWindowBytes;
  }

  /// Gives a short message that has credit to the P2PChannel, if it would overtake nothing.
  bool try_send(const Packet& packet);

  void post(const TransferPtr& send);
  /// Takes the place of a send that was refused.
  void post_refusal(std::int64_t tag, std::string_view reason);
  /// Queues a ClearToSend, a Taken or a Credit, which overtake the messages.
  void reply(const Envelope& envelope) { replies_.push_back(envelope); }
  /// Takes such a reply of the peer's.
  void on_reply(const Envelope& envelope);

  /// Whether this send is waiting for credit.
  bool holds(const Transfer& send) const { return held_.get() == &send; }
  /// Asks once for the credit that the peer has. `alone` says that no other thread may send.
  void ask_for_credit(bool alone);

  /// These give the P2PChannel what it has room for, and return whether there was any.
  bool push();
  bool push_replies();

  /// Whether the peer's packets should be read, for the replies among them.
  bool needs_replies() const { return !requested_.empty() || held_ || charged_ >= 2 * kCreditStep; }
  /// Whether it has packets that no call in flight stands for.
  bool has_backlog() const { return copies_ > 0 || !replies_.empty(); }
  /// Whether it has packets of calls that have finished, which the peer needs.
  bool owes_packets() const {
    return copies_ > 0 || std::ranges::count(replies_, Envelope::Taken, &Envelope::type) > 0;
  }
  /// It grows whenever the peer makes room.
  std::uint64_t progress() const { return progress_; }

  void list_sends(std::vector<TransferPtr>& into) const;
  void clear();

 private:
  /// A long send that waits for its receive.
  struct Request {
    TransferPtr send;
    std::unique_ptr<backends::Loan> loan;  ///< Its ReadyToSend carries the handle, if it has one.
  };

  /// A ReadyToSend, or a packet that owns its payload.
  struct Unsent {
    Envelope envelope;
    std::vector<std::byte> copy{};
    Request request{};
  };

  void send_or_copy(const Packet& packet);
  void send_eager(const TransferPtr& send);
  void request_to_send(TransferPtr send);
  void start_payload(TransferPtr send);
  bool push_unsent();
  bool push_fragments();

  int peer_;
  backends::P2PChannel& channel_;
  std::vector<TransferPtr>& finished_;
  std::deque<Envelope> replies_;
  std::deque<Unsent> unsent_;
  std::size_t copies_ = 0;
  TransferPtr held_;
  bool asked_ = false;
  std::unordered_map<std::uint32_t, Request> requested_;
  std::deque<TransferPtr> streaming_;
  DirectTransfers direct_;
  std::uint32_t next_request_ = 0;
  std::size_t charged_ = 0;
  std::uint64_t progress_ = 0;
};

}  // namespace rankwise::group
