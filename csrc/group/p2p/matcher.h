#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "group/p2p/send_queue.h"

namespace rankwise::group {

/// Pairs sends with receives, over a backend's P2PChannel, and keeps the unexpected messages that
/// arrive before their receives. It never blocks and has no lock.
///
/// A short message is one Eager packet. A long one begins with ReadyToSend. The receiver answers
/// with ClearToSend once it has a matching receive, and then the payload follows, in Data packets
/// or as a direct transfer. If the sender has lent the payload, the receiver copies it and answers
/// with Taken instead. So a long message that nobody expects yet costs little memory, and cannot
/// hold up those with other tags. A message between GPUs is a ReadyToSend without data, so that
/// both ends learn that it fits.
class Matcher {
 public:
  /// Thrown when a message and its receive differ. The receive stays in flight, untouched.
  struct Mismatch {
    int sender;
    Envelope sent;
    Envelope expected;
    std::string refusal;  ///< The sender's reason, if what it sent is a Refusal.
  };

  /// Thrown when the Inbox of a receive cannot take the message.
  struct NoRoom {
    OpKind kind;
    int sender;
    std::size_t bytes;
    std::string why;
  };

  Matcher(int rank, int size, backends::P2PChannel& p2p);
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;

  void post(const TransferPtr& transfer);

  enum class Attempt : std::uint8_t { Done, NotYet, NeedsTransfer };

  /// Whether the call is short, and between host memory here and that of one other rank.
  static bool is_simple(const Op& op, int rank, std::size_t eager_bytes) {
    const bool sends = op.kind == OpKind::Send;
    return (sends || op.kind == OpKind::Recv) && op.staging == nullptr && op.peer != rank &&
           op.peer != kAnySource && (sends ? op.input.bytes() : op.output.bytes()) <= eager_bytes;
  }

  /// Carries out a simple call without a Transfer, if it would overtake nothing.
  Attempt attempt(const Op& op, const Envelope& envelope);

  /// Takes in the packets that have arrived, and returns what a probe would find at once.
  std::optional<Message> look(const Op& probe);

  /// Takes the place of a call whose peer is valid. A refused send fails the receive that it meets,
  /// unless a refused receive is waiting for it.
  void refuse(const Op& op, std::string_view reason);

  /// Does what can be done without waiting. Returns whether anything happened.
  bool advance();

  /// The transfers that have succeeded wait here until they are taken.
  std::size_t finished() const { return finished_.size(); }
  void take_finished(std::vector<TransferPtr>& into);

  std::vector<TransferPtr> in_flight() const;

  /// Whether advance() may have work that no transfer in flight stands for.
  bool has_backlog() const { return has_backlog_; }
  /// `peer` must be another rank.
  SendQueue& sends_to(int peer) { return peers_[peer].sends; }

  /// Whether the peer's only thread can send no more until this rank receives what it has sent.
  bool holds_back(int peer) const { return peers_[peer].stuck; }

  /// From now on it receives all of the peer's packets, because the peer is about to leave.
  void take_all_from(int peer);

  /// Drops a receive or a probe that has no message yet. Returns whether it was one.
  bool withdraw(Transfer& receive);
  /// Puts the message of a receive that has succeeded back in its place.
  void put_back(const Transfer& receive);

  /// Drops everything that needs the ranks in `left`, and returns the transfers that it dropped.
  std::vector<TransferPtr> abandon(const std::vector<int>& left);

 private:
  /// Everything in flight with one peer.
  struct PeerState {
    SendQueue sends;
    std::deque<TransferPtr> arriving{};  ///< The peer sends their data in this order.
    DirectTransfers direct{};
    std::size_t unexpected = 0;
    std::size_t expecting = 0;  ///< Receives and probes that name this peer and still wait.
    std::size_t credit = 0;     ///< The credit that the peer has not been given yet.
    bool asked = false;         ///< Whether it is waiting for that.
    bool stuck = false;
    bool leaving = false;
  };

  void post_own_send(const TransferPtr& send);
  void post_receive(const TransferPtr& receive);
  PostedQueue& queue_of(const Transfer& transfer) { return transfer.probes() ? probes_ : posted_; }
  std::optional<PostedQueue::Place> find_posted(PostedQueue& queue, const MatchKey& key) const;
  std::optional<UnexpectedQueue::Place> find_unexpected(MatchKey key);
  void reveal(const UnexpectedMessage& message, const Envelope& probe);
  void answer(const TransferPtr& probe, const UnexpectedMessage& message);
  void drop_unexpected(UnexpectedQueue::Place place);
  std::size_t& expecting(int peer) {
    return peer == kAnySource ? expecting_any_ : peers_[peer].expecting;
  }

  bool expects_messages(const PeerState& state) const {
    return state.expecting > 0 || expecting_any_ > 0 || !state.arriving.empty();
  }
  bool receive_packets(int peer);
  void handle(int peer, const Packet& packet);
  void arrive(Arrival arrival, const Packet& packet);
  bool cancels_out(int sender, std::int64_t tag);
  void deliver(const TransferPtr& receive, const Arrival& arrival, const Packet& packet);
  void borrow(const TransferPtr& receive, const Packet& request);
  void fill(const TransferPtr& receive, const Packet& packet);
  void note_received(int sender, std::int64_t tag, std::size_t charge);
  void give_credit(int sender, std::size_t charge);

  int rank_;
  backends::P2PChannel& channel_;
  std::vector<TransferPtr> finished_;
  std::vector<PeerState> peers_;
  std::unordered_set<TransferPtr> unqueued_;  ///< Sends in flight that no SendQueue has.
  PostedQueue posted_;
  PostedQueue probes_;
  UnexpectedQueue unexpected_;
  /// How many receives were refused since the last message, by source and tag.
  std::map<std::pair<int, std::int64_t>, int> refused_;
  std::uint64_t serial_ = 0;
  std::size_t expecting_any_ = 0;
  int next_sender_ = 0;         ///< Any-source receives take the senders in turn, so none starves.
  std::size_t own_charge_ = 0;  ///< The window that short messages to itself use.
  bool has_backlog_ = false;
};

}  // namespace rankwise::group
