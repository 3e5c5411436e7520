#include "group/matcher.h"

#include <fmt/core.h>

#include <algorithm>

namespace rankwise::group {
namespace {

using backends::ConstBytes;
using backends::Envelope;
using backends::Record;

/// A rank whose own sends are held up keeps this much mail that it has not asked for. That frees
/// two ranks that both send many short messages before they receive.
constexpr std::size_t kMaxEarlyBytes = std::size_t{16} << 20;
constexpr std::size_t kEarlyOverhead = 128;

/// One peer that streams must not keep a thread from the others, or from its deadline.
constexpr int kRecordsPerRound = 8;

ConstBytes payload_of(const Transfer& send) {
  if (send.on_gpu()) return {};
  return {static_cast<const std::byte*>(send.op.input.data), send.op.input.bytes()};
}

/// GPUs pair their messages in order, whatever the tags.
bool is_meant_for(const Transfer& receive, const Envelope& sent) {
  return receive.op.tag == sent.tag || (sent.gpu && receive.on_gpu());
}

}  // namespace

std::string describe(bool sends, const Envelope& envelope, int peer) {
  return fmt::format(
      "{}{}({}{}={}, tag={}){}", sends ? "send" : "recv", envelope.object ? "_object" : "",
      envelope.object ? "" : fmt::format("{}[{}], ", envelope.dtype.name(), envelope.count),
      sends ? "dst" : "src", peer == kAnySource ? "any" : std::to_string(peer), envelope.tag,
      envelope.gpu ? " on the GPU" : "");
}

int& Matcher::expecting(const Transfer& receive) {
  return receive.op.peer == kAnySource ? expecting_any_ : links_[receive.op.peer].expecting;
}

void Matcher::post(const TransferPtr& transfer) {
  transfer->sends() ? post_send(transfer) : post_receive(transfer);
}

Matcher::Attempt Matcher::attempt(const Op& op) {
  using enum Attempt;
  const Link& link = links_[op.peer];
  if (op.kind == OpKind::Send) {
    const ConstBytes payload{static_cast<const std::byte*>(op.input.data), op.input.bytes()};
    const bool sent = link.unsent.empty() && mail_.try_send(op.peer, {envelope_of(op), payload});
    return sent ? Done : NeedsTransfer;
  }
  if (!link.early.empty() || wants_mail(link)) return NeedsTransfer;
  const std::optional<Record> record = mail_.peek(op.peer);
  if (!record) return NotYet;
  const Envelope& sent = record->envelope;
  // No message for a GPU is Whole.
  if (sent.type != Envelope::Whole || sent.object || sent.tag != op.tag ||
      sent.count != op.output.count || sent.dtype != op.output.dtype) {
    return NeedsTransfer;
  }
  record->take(static_cast<std::byte*>(op.output.data));
  mail_.pop(op.peer);
  return Done;
}

void Matcher::post_send(const TransferPtr& send) {
  Link& link = links_[send->peer];
  send->id = link.next_id++;
  if (send->peer != rank_) return link.unsent.push_back(send);

  link.offered.emplace(send->id, send);
  const Envelope envelope = send->envelope();
  if (envelope.type == Envelope::Offer) return handle(rank_, {envelope, {}}, send);
  handle(rank_, {envelope, payload_of(*send)});
  link.offered.erase(send->id);
  finished_.push_back(send);
}

void Matcher::post_receive(const TransferPtr& receive) {
  unmatched_.push_back(receive);
  ++expecting(*receive);
  const bool any = receive->peer == kAnySource;
  const int size = static_cast<int>(links_.size());
  for (int i = 0; i < (any ? size : 1); ++i) {
    if (match_early(receive, any ? (next_sender_ + i) % size : receive->peer)) {
      unmatched_.pop_back();
      return;
    }
  }
}

bool Matcher::match_early(const TransferPtr& receive, int sender) {
  std::list<Early>& early = links_[sender].early;
  const auto found = std::ranges::find_if(
      early, [&](const Early& each) { return is_meant_for(*receive, each.envelope); });
  if (found == early.end()) return false;
  deliver(receive, sender, {found->envelope, found->payload}, found->own_send);
  early_bytes_ -= found->payload.size() + kEarlyOverhead;
  early.erase(found);
  return true;
}

void Matcher::deliver(const TransferPtr& receive, int sender, const Record& record,
                      const TransferPtr& own_send) {
  const Envelope& sent = record.envelope;
  const Envelope expected = receive->envelope();
  if (sent.object != expected.object || sent.gpu != expected.gpu || sent.tag != expected.tag ||
      (!sent.object && (sent.count != expected.count || sent.dtype != expected.dtype))) {
    throw Mismatch{sender, sent, expected};
  }
  const Op& op = receive->op;
  const std::size_t bytes = sent.gpu ? 0 : sent.count * sent.dtype.size();
  void* room = sent.object ? op.inbox->allocate(0, bytes) : op.output.data;
  receive->landing = {static_cast<std::byte*>(room), bytes};
  receive->peer = sender;
  --expecting(*receive);
  next_sender_ = (sender + 1) % static_cast<int>(links_.size());

  Link& link = links_[sender];
  if (own_send) {
    fill(receive, {sent, payload_of(*own_send)});
    link.offered.erase(own_send->id);
    finished_.push_back(own_send);
  } else if (sent.type == Envelope::Whole) {
    fill(receive, record);
  } else {
    link.accepts.push_back(sent.transfer);
    link.arriving.push_back(receive);
  }
}

void Matcher::fill(const TransferPtr& receive, const Record& record) {
  const ConstBytes payload = record.payload;
  std::byte* to = receive->landing.data() + receive->moved;
  if (receive->peer != rank_) {
    // As for two ranks that each have an input and an output.
    record.take(to, kernels::stores_for(2 * receive->landing.size(), 2));
  } else if (!payload.empty()) {
    std::memmove(to, payload.data(), payload.size());  // A rank's own two buffers may overlap.
  }
  receive->moved += payload.size();
  if (receive->moved == receive->landing.size()) finished_.push_back(receive);
}

void Matcher::handle(int peer, const Record& record, const TransferPtr& own_send) {
  Link& link = links_[peer];
  const Envelope& envelope = record.envelope;
  if (envelope.type == Envelope::Accept) {
    if (auto send = link.offered.extract(envelope.transfer)) {
      link.streaming.push_back(std::move(send.mapped()));
    }
    return;
  }
  if (envelope.type == Envelope::Fragment) {
    if (link.arriving.empty()) return;
    const TransferPtr& receive = link.arriving.front();
    fill(receive, record);
    if (receive->moved == receive->landing.size()) link.arriving.pop_front();
    return;
  }
  const auto receive = std::ranges::find_if(unmatched_, [&](const TransferPtr& each) {
    return is_meant_for(*each, envelope) && (each->peer == peer || each->peer == kAnySource);
  });
  if (receive != unmatched_.end()) {
    deliver(*receive, peer, record, own_send);
    unmatched_.erase(receive);
  } else {
    link.early.push_back({envelope, std::vector<std::byte>(record.payload.size()), own_send});
    record.take(link.early.back().payload.data());
    early_bytes_ += record.payload.size() + kEarlyOverhead;
  }
}

bool Matcher::push(int peer) {
  Link& link = links_[peer];
  bool sent = false;
  for (; !link.accepts.empty(); link.accepts.pop_front(), sent = true) {
    Envelope accept;
    accept.type = Envelope::Accept;
    accept.transfer = link.accepts.front();
    if (!mail_.try_send(peer, {accept, {}})) return sent;
  }
  for (; !link.unsent.empty(); link.unsent.pop_front(), sent = true) {
    TransferPtr& send = link.unsent.front();
    const Envelope envelope = send->envelope();
    const bool whole = envelope.type == Envelope::Whole;
    if (!mail_.try_send(peer, {envelope, whole ? payload_of(*send) : ConstBytes{}})) return sent;
    if (whole) {
      finished_.push_back(std::move(send));
    } else {
      link.offered.emplace(envelope.transfer, std::move(send));
    }
  }
  for (int round = 0; round < kRecordsPerRound && !link.streaming.empty(); ++round, sent = true) {
    TransferPtr& send = link.streaming.front();
    const ConstBytes rest = payload_of(*send).subspan(send->moved);
    const std::size_t size =
        std::min(rest.size(), mail_.fragment_bytes(peer, send->op.input.bytes()));
    Envelope fragment;
    fragment.type = Envelope::Fragment;
    if (!mail_.try_send(peer, {fragment, rest.first(size)})) return sent;
    send->moved += size;
    if (size < rest.size()) continue;
    finished_.push_back(std::move(send));
    link.streaming.pop_front();
  }
  return sent;
}

/// Mail that is left in the backend holds its sender back, which bounds our memory.
bool Matcher::wants_mail(const Link& link) const {
  return link.expecting > 0 || expecting_any_ > 0 || !link.arriving.empty() ||
         !link.offered.empty() ||
         ((!link.unsent.empty() || !link.streaming.empty()) && early_bytes_ < kMaxEarlyBytes);
}

bool Matcher::pull(int peer) {
  int records = 0;
  for (; records < kRecordsPerRound && wants_mail(links_[peer]); ++records) {
    const std::optional<Record> record = mail_.peek(peer);
    if (!record) break;
    handle(peer, *record);
    mail_.pop(peer);
  }
  return records > 0;
}

bool Matcher::advance() {
  bool moved = !finished_.empty();
  const int size = static_cast<int>(links_.size());
  for (int i = 0, peer = next_sender_; i < size; ++i, peer = peer + 1 < size ? peer + 1 : 0) {
    if (peer == rank_) continue;
    moved |= push(peer);
    if (pull(peer)) {
      moved = true;
      push(peer);
    }
  }
  return moved;
}

void Matcher::take_finished(std::vector<TransferPtr>& into) {
  std::ranges::move(finished_, std::back_inserter(into));
  finished_.clear();
}

std::vector<TransferPtr> Matcher::in_flight() const {
  std::vector<TransferPtr> all(unmatched_.begin(), unmatched_.end());
  for (const Link& link : links_) {
    for (const auto* queue : {&link.unsent, &link.streaming, &link.arriving}) {
      all.insert(all.end(), queue->begin(), queue->end());
    }
    for (const auto& [id, send] : link.offered) all.push_back(send);
  }
  return all;
}

void Matcher::withdraw(const TransferPtr& transfer) {
  if (const auto found = std::ranges::find(unmatched_, transfer); found != unmatched_.end()) {
    --expecting(*transfer);
    unmatched_.erase(found);
    return;
  }
  Link& link = links_[transfer->peer];
  if (transfer->sends() && link.offered.erase(transfer->id) > 0) return;
  for (auto* queue : {&link.unsent, &link.streaming, &link.arriving}) {
    if (const auto found = std::ranges::find(*queue, transfer); found != queue->end()) {
      queue->erase(found);
      return;
    }
  }
}

}  // namespace rankwise::group
