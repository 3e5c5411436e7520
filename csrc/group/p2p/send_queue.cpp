#include "group/p2p/send_queue.h"

#include <algorithm>
#include <utility>

namespace rankwise::group {
namespace {

/// One peer that streams must not keep a thread from the others, or from its deadline.
constexpr int kFragmentsPerRound = 8;
constexpr int kUnsentPerRound = 64;

}  // namespace

bool SendQueue::try_send(const Packet& packet) {
  if (!unsent_.empty()) push_unsent();
  if (!unsent_.empty() || !channel_.try_send(peer_, packet)) return false;
  charged_ += charge_for(packet.payload.size());
  return true;
}

void SendQueue::send_or_copy(const Packet& packet) {
  if (try_send(packet)) return;
  unsent_.push_back({packet.envelope, {packet.payload.begin(), packet.payload.end()}});
  ++copies_;
  charged_ += charge_for(packet.payload.size());
}

void SendQueue::send_eager(const TransferPtr& send) {
  send_or_copy({send->envelope, send->payload()});
  finished_.push_back(send);
}

void SendQueue::request_to_send(TransferPtr send) {
  Envelope envelope = send->envelope;
  envelope.type = Envelope::ReadyToSend;
  envelope.transfer = next_request_++;
  auto loan = channel_.lend(peer_, send->payload());
  const std::uint64_t handle = loan ? loan->handle() : 0;
  const ConstBytes bytes = std::as_bytes(std::span(&handle, loan ? 1 : 0));
  unsent_.push_back({envelope, {bytes.begin(), bytes.end()}, {std::move(send), std::move(loan)}});
}

void SendQueue::post(const TransferPtr& send) {
  if (held_) request_to_send(std::exchange(held_, nullptr));
  if (send->envelope.type == Envelope::Eager) {
    if (has_credit(send->payload().size())) return send_eager(send);
    if (send->blocking) {
      held_ = send;
      asked_ = false;
      return;
    }
  }
  request_to_send(send);
}

void SendQueue::post_refusal(std::int64_t tag, std::string_view reason) {
  if (held_) request_to_send(std::exchange(held_, nullptr));
  send_or_copy(
      {{.tag = tag, .dtype = {}, .type = Envelope::Refusal}, std::as_bytes(std::span(reason))});
}

void SendQueue::start_payload(TransferPtr send) {
  const ConstBytes payload = send->payload();
  if (payload.empty() ||
      !direct_.add(send, payload.size(), channel_.start_send(peer_, {send->envelope, payload}))) {
    streaming_.push_back(std::move(send));
  }
}

void SendQueue::on_reply(const Envelope& envelope) {
  if (envelope.type != Envelope::Credit) {
    const auto found = requested_.find(envelope.transfer);
    if (found == requested_.end()) return;
    const auto& [send, loan] = found->second;
    if (loan) loan->finish();
    loan ? finished_.push_back(send) : start_payload(send);
    requested_.erase(found);
    return;
  }
  charged_ -= std::min<std::size_t>(charged_, envelope.count);
  ++progress_;
  asked_ = false;
  if (held_ && charged_ + charge_for(held_->payload().size()) <= kWindowBytes) {
    send_eager(held_);
    held_.reset();
  }
}

void SendQueue::ask_for_credit(bool alone) {
  if (std::exchange(asked_, true)) return;
  unsent_.push_back({{.count = alone ? 1U : 0U, .dtype = {}, .type = Envelope::CreditRequest}});
  ++copies_;
}

bool SendQueue::push_unsent() {
  int sent = 0;
  for (; sent < kUnsentPerRound && !unsent_.empty(); ++sent, ++progress_, unsent_.pop_front()) {
    Unsent& next = unsent_.front();
    if (!channel_.try_send(peer_, {next.envelope, next.copy})) break;
    if (next.request.send) {
      requested_.emplace(next.envelope.transfer, std::move(next.request));
    } else {
      --copies_;
    }
  }
  return sent > 0;
}

bool SendQueue::push_fragments() {
  int sent = 0;
  for (; sent < kFragmentsPerRound && !streaming_.empty(); ++sent) {
    TransferPtr& send = streaming_.front();
    const ConstBytes rest = send->payload().subspan(send->moved);
    const std::size_t size =
        std::min(rest.size(), channel_.fragment_bytes(peer_, send->op.input.bytes()));
    if (!channel_.try_send(peer_, {{.dtype = {}, .type = Envelope::Data}, rest.first(size)})) break;
    send->moved += size;
    if (size < rest.size()) continue;
    finished_.push_back(std::move(send));
    streaming_.pop_front();
  }
  return sent > 0;
}

bool SendQueue::push_replies() {
  bool sent = false;
  for (; !replies_.empty() && channel_.try_send(peer_, {replies_.front(), {}}); sent = true)
    replies_.pop_front();
  return sent;
}

bool SendQueue::push() {
  bool sent = !replies_.empty() && push_replies();
  if (!direct_.empty()) sent |= direct_.advance(finished_);
  if (!replies_.empty()) return sent;
  if (!unsent_.empty()) sent |= push_unsent();
  if (!streaming_.empty()) sent |= push_fragments();
  return sent;
}

void SendQueue::list_sends(std::vector<TransferPtr>& into) const {
  if (held_) into.push_back(held_);
  for (const auto& [number, request] : requested_) into.push_back(request.send);
  into.insert(into.end(), streaming_.begin(), streaming_.end());
  direct_.list(into);
  if (unsent_.size() == copies_) return;
  for (const Unsent& each : unsent_) {
    if (each.request.send) into.push_back(each.request.send);
  }
}

void SendQueue::clear() {
  replies_.clear();
  unsent_.clear();
  copies_ = 0;
  held_.reset();
  requested_.clear();
  streaming_.clear();
  direct_.clear();
}

}  // namespace rankwise::group
