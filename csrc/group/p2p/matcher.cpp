#include "group/p2p/matcher.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace rankwise::group {
namespace {

/// One peer that streams must not keep a thread from the others, or from its deadline.
constexpr int kPacketsPerRound = 8;

bool fits(const Envelope& sent, const Envelope& expected) {
  if (sent.type == Envelope::Refusal || sent.object != expected.object ||
      sent.gpu != expected.gpu || sent.tag != expected.tag) {
    return false;
  }
  const bool has_length = sent.count == expected.count || expected.count == Envelope::kAnyCount;
  return sent.object || (has_length && sent.dtype == expected.dtype &&
                         backends::shapes_meet(sent.shape, expected.shape));
}

void* allocate(const Op& receive, int sender, std::size_t bytes) try {
  return receive.inbox->allocate(0, bytes);
} catch (const MismatchError& error) {
  throw Matcher::NoRoom{receive.kind, sender, bytes, error.what()};
}

}  // namespace

Matcher::Matcher(int rank, int size, backends::P2PChannel& p2p) : rank_(rank), channel_(p2p) {
  peers_.reserve(size);
  for (int peer = 0; peer < size; ++peer) peers_.push_back({SendQueue(peer, p2p, finished_)});
}

void Matcher::post(const TransferPtr& transfer) {
  if (!transfer->sends()) return post_receive(transfer);
  if (transfer->peer == rank_) return post_own_send(transfer);
  SendQueue& sends = sends_to(transfer->peer);
  try {
    // The credit that it needs may have arrived already.
    while (transfer->envelope.type == Envelope::Eager &&
           !sends.has_credit(transfer->payload().size()) && receive_packets(transfer->peer)) {
    }
    sends.post(transfer);
  } catch (...) {
    unqueued_.insert(transfer);  // It must still end with the group's error.
    throw;
  }
}

Matcher::Attempt Matcher::attempt(const Op& op, const Envelope& envelope) {
  using enum Attempt;
  PeerState& state = peers_[op.peer];
  if (op.kind == OpKind::Send) {
    const ConstBytes payload{static_cast<const std::byte*>(op.input.data), op.input.bytes()};
    if (!state.sends.has_credit(payload.size())) return NeedsTransfer;
    return state.sends.try_send({envelope, payload}) ? Done : NotYet;
  }
  if (state.unexpected > 0 || expects_messages(state)) return NeedsTransfer;
  const std::optional<Packet> packet = channel_.peek(op.peer);
  if (!packet) return state.sends.has_backlog() ? NeedsTransfer : NotYet;
  if (packet->envelope.type != Envelope::Eager || !fits(packet->envelope, envelope)) {
    return NeedsTransfer;
  }
  packet->take(static_cast<std::byte*>(op.output.data));
  channel_.pop(op.peer);
  note_received(op.peer, op.tag, charge_for(packet->payload.size()));
  return Done;
}

void Matcher::post_own_send(const TransferPtr& send) {
  Envelope envelope = send->envelope;
  const std::size_t charge = charge_for(send->payload().size());
  if (envelope.type == Envelope::Eager && own_charge_ + charge > kWindowBytes) {
    envelope.type = Envelope::ReadyToSend;
    peers_[rank_].stuck = send->blocking;
  }
  unqueued_.insert(send);  // It is in flight from here on, even if it does not fit its receive.
  if (envelope.type == Envelope::ReadyToSend)
    return arrive({rank_, ++serial_, true, send}, {envelope, {}});
  own_charge_ += charge;
  arrive({rank_, ++serial_}, {envelope, send->payload()});
  unqueued_.erase(send);
  finished_.push_back(send);
}

std::optional<UnexpectedQueue::Place> Matcher::find_unexpected(MatchKey key) {
  if (key.peer != kAnySource || unexpected_.empty()) return unexpected_.find(key);
  const int size = static_cast<int>(peers_.size());
  for (int i = 0; i < size; ++i) {
    key.peer = (next_sender_ + i) % size;
    if (peers_[key.peer].unexpected == 0) continue;
    if (const auto found = unexpected_.find(key)) return found;
  }
  return std::nullopt;
}

void Matcher::drop_unexpected(UnexpectedQueue::Place place) {
  --peers_[place->key.peer].unexpected;
  unexpected_.take(place);
}

void Matcher::post_receive(const TransferPtr& receive) {
  const MatchKey key{receive->peer, receive->op.tag, receive->envelope.gpu};
  receive->place = queue_of(*receive).add(key, ++serial_, receive);
  ++expecting(key.peer);
  if (const auto found = find_unexpected(key)) {
    const UnexpectedMessage& message = (*found)->item;
    if (receive->probes()) return answer(receive, message);
    deliver(receive, message.arrival, {message.envelope, message.payload});
    drop_unexpected(*found);
  }
}

void Matcher::reveal(const UnexpectedMessage& message, const Envelope& probe) {
  const int sender = message.arrival.sender;
  if (message.envelope.type == Envelope::Refusal) {
    const auto* reason = reinterpret_cast<const char*>(message.payload.data());
    throw Mismatch{sender, message.envelope, probe, {reason, message.payload.size()}};
  }
  next_sender_ = sender;  // So the next receive from any rank gets this very message.
}

void Matcher::answer(const TransferPtr& probe, const UnexpectedMessage& message) {
  reveal(message, probe->envelope);
  withdraw(*probe);
  probe->peer = message.arrival.sender;
  probe->matched = message.envelope;
  finished_.push_back(probe);
}

std::optional<Message> Matcher::look(const Op& probe) {
  const MatchKey key{probe.peer, probe.tag};
  auto found = find_unexpected(key);
  for (int peer = 0; peer < std::ssize(peers_) && !found; ++peer) {
    if (peer == rank_ || (probe.peer != peer && probe.peer != kAnySource)) continue;
    ++peers_[peer].expecting;
    while (!found && receive_packets(peer)) found = find_unexpected(key);
    --peers_[peer].expecting;
  }
  advance();
  found = find_unexpected(key);
  if (!found) return std::nullopt;
  reveal((*found)->item, envelope_of(probe));
  return message_of((*found)->key.peer, (*found)->item.envelope);
}

bool Matcher::withdraw(Transfer& receive) {
  if (!receive.place) return false;
  --expecting(receive.op.peer);
  queue_of(receive).take(*std::exchange(receive.place, std::nullopt));
  return true;
}

void Matcher::put_back(const Transfer& receive) {
  Envelope envelope = receive.matched;
  envelope.type = Envelope::Eager;
  arrive({receive.peer, receive.arrival, false}, {envelope, receive.destination});
}

void Matcher::refuse(const Op& op, std::string_view reason) {
  if (is_send(op) && op.peer != rank_) return sends_to(op.peer).post_refusal(op.tag, reason);
  if (is_send(op)) return;  // The sender is the receiver, and has its error already.
  const auto found = find_unexpected({op.peer, op.tag});
  if (!found || (*found)->item.envelope.type != Envelope::Refusal) {
    ++refused_[{op.peer, op.tag}];
    return;
  }
  give_credit((*found)->key.peer, charge_for((*found)->item.payload.size()));
  drop_unexpected(*found);
}

/// Returns whether a refused receive was waiting for a refused send.
bool Matcher::cancels_out(int sender, std::int64_t tag) {
  auto found = refused_.find({sender, tag});
  if (found == refused_.end()) found = refused_.find({kAnySource, tag});
  if (found == refused_.end()) return false;
  if (--found->second == 0) refused_.erase(found);
  return true;
}

void Matcher::give_credit(int sender, std::size_t charge) {
  PeerState& state = peers_[sender];
  if (charge > 0) state.stuck = false;
  if (sender == rank_) {
    own_charge_ -= charge;
    return;
  }
  state.credit += charge;
  if (state.credit < (state.asked ? 1 : kCreditStep)) return;
  state.sends.reply(
      {.count = std::exchange(state.credit, 0), .dtype = {}, .type = Envelope::Credit});
  state.asked = state.stuck = false;
  state.sends.push_replies();
  has_backlog_ |= state.sends.has_backlog();
}

void Matcher::note_received(int sender, std::int64_t tag, std::size_t charge) {
  give_credit(sender, charge);
  if (refused_.empty()) return;
  // The program has made those receives again, so a later refused send must be reported to it.
  refused_.erase({sender, tag});
  refused_.erase({kAnySource, tag});
}

void Matcher::deliver(const TransferPtr& receive, const Arrival& arrival, const Packet& packet) {
  const Envelope& sent = packet.envelope;
  const int sender = arrival.sender;
  if (!fits(sent, receive->envelope)) {
    std::string refusal(sent.type == Envelope::Refusal ? packet.payload.size() : 0, ' ');
    if (!refusal.empty()) packet.take(reinterpret_cast<std::byte*>(refusal.data()));
    throw Mismatch{sender, sent, receive->envelope, std::move(refusal)};
  }
  const Op& op = receive->op;
  const std::size_t bytes = sent.gpu ? 0 : sent.count * sent.dtype.size();
  void* room = op.kind == OpKind::Recv ? op.output.data : allocate(op, sender, bytes);
  withdraw(*receive);
  receive->destination = {static_cast<std::byte*>(room), bytes};
  receive->peer = sender;
  receive->matched = sent;
  receive->arrival = arrival.serial;
  next_sender_ = (sender + 1) % static_cast<int>(peers_.size());

  const bool whole = sent.type == Envelope::Eager;
  if (arrival.own_send) {
    fill(receive, {sent, arrival.own_send->payload()});
    unqueued_.erase(arrival.own_send);
    finished_.push_back(arrival.own_send);
  } else if (whole) {
    fill(receive, packet);
  } else if (!packet.payload.empty()) {
    borrow(receive, packet);
  } else {
    PeerState& state = peers_[sender];
    if (bytes == 0 ||
        !state.direct.add(receive, bytes, channel_.start_receive(sender, receive->destination))) {
      state.arriving.push_back(receive);
    }
    state.sends.reply({.dtype = {}, .transfer = sent.transfer, .type = Envelope::ClearToSend});
  }
  note_received(sender, sent.tag, whole && arrival.charged ? charge_for(bytes) : 0);
}

void Matcher::borrow(const TransferPtr& receive, const Packet& request) {
  PeerState& state = peers_[receive->peer];
  std::uint64_t loan = 0;
  std::memcpy(&loan, request.payload.data(), sizeof loan);
  if (!channel_.borrow(receive->peer, loan, receive->destination)) {
    return state.arriving.push_back(receive);  // It ends when the sender's failure becomes known.
  }
  receive->moved = receive->destination.size();
  finished_.push_back(receive);
  state.sends.reply({.dtype = {}, .transfer = request.envelope.transfer, .type = Envelope::Taken});
}

void Matcher::fill(const TransferPtr& receive, const Packet& packet) {
  const ConstBytes payload = packet.payload;
  std::byte* to = receive->destination.data() + receive->moved;
  if (receive->peer != rank_) {
    // The cache holds as much as for two ranks that each have an input and an output.
    packet.take(to, kernels::write_mode_for(2 * receive->destination.size(), 2));
  } else if (!payload.empty()) {
    std::memmove(to, payload.data(), payload.size());  // A rank's own two buffers may overlap.
  }
  receive->moved += payload.size();
  if (receive->moved == receive->destination.size()) finished_.push_back(receive);
}

std::optional<PostedQueue::Place> Matcher::find_posted(PostedQueue& queue,
                                                       const MatchKey& key) const {
  const auto found = queue.find(key);
  if (expecting_any_ == 0) return found;
  return PostedQueue::older(found, queue.find({kAnySource, key.tag, key.gpu}));
}

void Matcher::arrive(Arrival arrival, const Packet& packet) {
  const Envelope& envelope = packet.envelope;
  const MatchKey key{arrival.sender, envelope.tag, envelope.gpu};
  if (const auto found = find_posted(posted_, key)) {
    const TransferPtr receive = (*found)->item;
    return deliver(receive, arrival, packet);
  }
  std::vector<std::byte> payload(packet.payload.size());
  packet.take(payload.data());
  const std::uint64_t serial = arrival.serial;
  const auto kept =
      unexpected_.add(key, serial, {std::move(arrival), envelope, std::move(payload)});
  ++peers_[key.peer].unexpected;
  while (const auto found = find_posted(probes_, key)) {
    const TransferPtr probe = (*found)->item;
    answer(probe, kept->item);
  }
}

void Matcher::handle(int peer, const Packet& packet) {
  PeerState& state = peers_[peer];
  const Envelope& envelope = packet.envelope;
  switch (envelope.type) {
    case Envelope::ClearToSend:
    case Envelope::Taken:
    case Envelope::Credit:
      return state.sends.on_reply(envelope);
    case Envelope::CreditRequest:
      state.asked = true;
      state.stuck = envelope.count != 0;
      return give_credit(peer, 0);
    case Envelope::Data:
      if (state.arriving.empty()) return;
      fill(state.arriving.front(), packet);
      if (state.arriving.front()->moved == state.arriving.front()->destination.size())
        state.arriving.pop_front();
      return;
    default:
      state.stuck = false;
      if (envelope.type == Envelope::Refusal && cancels_out(peer, envelope.tag)) {
        return give_credit(peer, charge_for(packet.payload.size()));
      }
      return arrive({peer, ++serial_}, packet);
  }
}

/// Packets stay in the P2PChannel until they are needed, so that attempt() can take them from
/// there.
bool Matcher::receive_packets(int peer) {
  const PeerState& state = peers_[peer];
  int packets = 0;
  for (; packets < kPacketsPerRound &&
         (expects_messages(state) || state.sends.needs_replies() || state.leaving);
       ++packets) {
    const std::optional<Packet> packet = channel_.peek(peer);
    if (!packet) break;
    handle(peer, *packet);
    channel_.pop(peer);
  }
  return packets > 0;
}

bool Matcher::advance() {
  bool moved = !finished_.empty();
  has_backlog_ = false;
  const int size = static_cast<int>(peers_.size());
  for (int i = 0, peer = next_sender_; i < size; ++i, peer = peer + 1 < size ? peer + 1 : 0) {
    if (peer == rank_) continue;
    PeerState& state = peers_[peer];
    moved |= state.sends.push();
    if (receive_packets(peer)) {
      moved = true;
      state.sends.push();
    }
    if (!state.direct.empty()) moved |= state.direct.advance(finished_);
    has_backlog_ |= state.leaving || state.sends.has_backlog();
  }
  return moved;
}

void Matcher::take_all_from(int peer) {
  peers_[peer].leaving = true;
  has_backlog_ = true;
}

void Matcher::take_finished(std::vector<TransferPtr>& into) {
  std::ranges::move(finished_, std::back_inserter(into));
  finished_.clear();
}

std::vector<TransferPtr> Matcher::in_flight() const {
  std::vector<TransferPtr> all(unqueued_.begin(), unqueued_.end());
  for (const PostedQueue* queue : {&posted_, &probes_}) {
    queue->for_each([&](const TransferPtr& waiting) { all.push_back(waiting); });
  }
  for (const PeerState& state : peers_) {
    state.sends.list_sends(all);
    state.direct.list(all);
    all.insert(all.end(), state.arriving.begin(), state.arriving.end());
  }
  return all;
}

std::vector<TransferPtr> Matcher::abandon(const std::vector<int>& left) {
  const bool is_alone = std::ranges::count(left, rank_) + peers_.size() == left.size() + 1;
  std::vector<bool> is_gone(peers_.size());
  bool expected = is_alone && peers_.size() > 1 && expecting_any_ > 0;
  std::vector<TransferPtr> dropped;
  for (const int peer : left) {
    if (peer == rank_) continue;
    PeerState& state = peers_[peer];
    is_gone[peer] = true;
    expected |= state.expecting > 0;
    state.sends.list_sends(dropped);
    state.sends.clear();
    std::ranges::move(state.arriving, std::back_inserter(dropped));
    state.arriving.clear();
    state.direct.list(dropped);
    state.direct.clear();
    state.leaving = false;
  }
  if (!expected) return dropped;
  const std::size_t first = dropped.size();
  for (const PostedQueue* queue : {&posted_, &probes_}) {
    queue->for_each([&](const TransferPtr& waiting) {
      const bool is_orphan = waiting->peer == kAnySource ? is_alone : is_gone[waiting->peer];
      if (is_orphan) dropped.push_back(waiting);
    });
  }
  for (const TransferPtr& receive : std::span(dropped).subspan(first)) withdraw(*receive);
  return dropped;
}

}  // namespace rankwise::group
