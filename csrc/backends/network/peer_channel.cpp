#include "backends/network/peer_channel.h"

#include <cstring>

#include "base/process.h"

namespace rankwise::backends::network {
namespace {

constexpr int kChannel = 0;
constexpr int kCloseChannel = 1;
constexpr std::size_t kHeaderBytes = kernels::kCacheLine;
constexpr std::size_t kBufferBytes = kHeaderBytes + PeerChannel::kMaxPayload;

/// Frees a send that the peer is known to have received.
void reap(std::unique_ptr<Request>& send) {
  while (send && send->wait() == Request::Pending) {
  }
  send.reset();
}

Content content_of(const Envelope& envelope) {
  return envelope.object || envelope.type == Envelope::Refusal ? Content::Other : Content::Array;
}

}  // namespace

class PeerChannel::Payload final : public DirectTransfer {
 public:
  Payload(PeerChannel& channel, std::unique_ptr<Request> request, std::size_t size)
      : channel_(channel), request_(std::move(request)), size_(size) {}

  std::size_t poll() override {
    const Request::State state = request_->poll();
    if (state == Request::Broken) channel_.note_break(*channel_.payloads_);
    return state == Request::Done ? size_ : std::min(request_->moved(), size_ - 1);
  }

 private:
  PeerChannel& channel_;
  std::unique_ptr<Request> request_;
  std::size_t size_;
};

PeerChannel::~PeerChannel() {
  stopping_ = true;
  if (packets_) packets_->abort();
  if (payloads_) payloads_->abort();
  if (thread_.joinable()) thread_.join();
}

bool PeerChannel::serve() {
  if (!connected_) return !stopping_ && !shared_.monitor.gone(peer_) && !connect();
  const bool drains = close_signalled_ && !ended_ && !drain();
  return report_break() || drains;
}

/// Returns whether it is connected.
bool PeerChannel::connect() {
  if (!packets_attempt_) {
    packets_attempt_.emplace(shared_.packets, peer_);
    if (shared_.payloads != nullptr) payloads_attempt_.emplace(*shared_.payloads, peer_);
  }
  if (!packets_) packets_ = packets_attempt_->poll();
  if (payloads_attempt_ && !payloads_) payloads_ = payloads_attempt_->poll();
  if (!packets_ || (payloads_attempt_ && !payloads_)) return false;
  start_receiving();
  connected_ = true;
  shared_.event_count.notify();
  return true;
}

void PeerChannel::start_receiving() {
  if (payloads_) payloads_->watch([this](int) { shared_.event_count.notify(); });
  watched_ = packets_->watch([this](int channel) {
    if (channel != kCloseChannel) return shared_.event_count.notify();
    close_signalled_ = true;
    shared_.request_service();
  });
  if (watched_) {
    // This ends when the peer signals that it is closing, or the connection breaks.
    close_signal_ = packets_->receive(kCloseChannel, {&close_byte_, 1});
    if (close_signal_->poll() == Request::Pending) return;
  } else {
    thread_ = start_thread("rankwise-peer", [this] {
      try {
        while (last_ != Goodbye && last_ != Broken) last_ = receive_next(&Request::wait);
      } catch (const std::exception& error) {
        last_ = Broken;
        shared_.monitor.connection_failed(peer_, Failure::Other, "cannot exchange messages with",
                                          error.what());
      }
      close_signalled_ = true;
      shared_.request_service();
    });
    return;
  }
  close_signalled_ = true;
  shared_.request_service();
}

/// Receives the packets that are left, and then closes their connection. Returns whether it has.
bool PeerChannel::drain() {
  // On a direct transport, this rank's own signal ends on that channel too.
  if (watched_ && close_signal_->poll() == Request::Pending) return true;
  poll_until([] { return false; });
  std::unique_lock lock(receiving_);
  const ReceiveResult last = last_;
  lock.unlock();
  if (last != Goodbye && last != Broken) return false;
  packets_->abort();
  if (last == Broken) note_break(*packets_);
  ended_ = true;
  return true;
}

void PeerChannel::note_break(const Connection& connection) {
  const Connection* none = nullptr;
  if (broken_.compare_exchange_strong(none, &connection)) shared_.request_service();
}

/// Returns whether it is still giving the coordinator time to report the real cause.
bool PeerChannel::report_break() {
  const Connection* const broken = broken_;
  if (broken == nullptr || stopping_ || shared_.monitor.gone(peer_)) return false;
  if (!grace_period_) grace_period_.emplace(kGracePeriod);
  if (!grace_period_->passed()) return true;
  stopping_ = true;
  shared_.monitor.connection_failed(peer_, Failure::PeerLost, "lost its connection with",
                                    broken->error_text());
  return false;
}

/// Receives packets until `enough()`, which runs under the lock. Returns false if too few have
/// come.
template <class Enough>
bool PeerChannel::poll_until(Enough enough) {
  const auto has_enough = [&] {
    const std::lock_guard lock(mutex_);
    return enough();
  };
  if (has_enough()) return true;
  if (!watched_) return false;
  const std::lock_guard lock(receiving_);
  do {
    if (last_ == Goodbye || last_ == Broken) return has_enough();
    if ((last_ = receive_next(&Request::poll)) == Nothing) return has_enough();
  } while (!has_enough());
  return true;
}

Scratch PeerChannel::take_spare() {
  const std::lock_guard lock(mutex_);
  if (spares_.empty()) return {};
  Scratch memory = std::move(spares_.back());
  spares_.pop_back();
  return memory;
}

PeerChannel::ReceiveResult PeerChannel::receive_next(Request::State (Request::*look)()) {
  while (posted_.size() < kPosted) {
    Scratch memory = take_spare();
    const Bytes room{memory.reserve(kBufferBytes), kBufferBytes};
    posted_.push_back({std::move(memory), packets_->receive(kChannel, room)});
  }
  const Request::State state = (*posted_.front().request.*look)();
  if (state != Request::Done) return state == Request::Broken ? Broken : Nothing;
  Scratch memory = std::move(posted_.front().memory);
  posted_.pop_front();

  Header header;
  static_assert(sizeof header <= kHeaderBytes);
  std::memcpy(&header, memory.data(), sizeof header);
  if (header.kind == Header::Goodbye) return Goodbye;
  std::unique_lock lock(mutex_);
  confirmed_ = header.popped;
  header.kind == Header::Credit ? spares_.push_back(std::move(memory))
                                : received_.push_back(std::move(memory));
  lock.unlock();
  shared_.event_count.notify();
  return Something;
}

bool PeerChannel::try_send(const Packet& packet) {
  std::uint64_t confirmed = 0;
  if (!connected_ || !poll_until([&] { return sent_ - (confirmed = confirmed_) < kWindow; }))
    return false;
  const auto recycle = [this](Scratch& memory) {
    const std::lock_guard lock(mutex_);
    spares_.push_back(std::move(memory));
  };
  for (; !sending_.empty() && sending_.front().number < confirmed; sending_.pop_front()) {
    reap(sending_.front().request);
    recycle(sending_.front().memory);
  }

  PacketBuffer buffer{take_spare(), nullptr, sent_++};
  const Header header{packet.envelope, reported_ = popped_,
                      static_cast<std::uint32_t>(packet.payload.size())};
  std::byte* data = buffer.memory.reserve(kHeaderBytes + header.size);
  std::memset(data, 0, kHeaderBytes);
  std::memcpy(data, &header, sizeof header);
  kernels::copy(data + kHeaderBytes, packet.payload.data(), header.size);
  buffer.request =
      packets_->send(kChannel, {data, kHeaderBytes + header.size}, content_of(packet.envelope));
  // This also hands whatever has not gone yet to the transport.
  buffer.request->poll() == Request::Done ? recycle(buffer.memory)
                                          : sending_.push_back(std::move(buffer));
  return true;
}

std::optional<Packet> PeerChannel::peek() {
  if (!connected_ || !poll_until([this] { return !received_.empty(); })) return std::nullopt;
  const std::lock_guard lock(mutex_);
  Header header;
  std::memcpy(&header, received_.front().data(), sizeof header);
  return Packet{header.envelope, {received_.front().data() + kHeaderBytes, header.size}};
}

void PeerChannel::pop() {
  std::unique_lock lock(mutex_);
  spares_.push_back(std::move(received_.front()));
  received_.pop_front();
  lock.unlock();
  if (++popped_ - reported_ < kWindow / 2) return;
  // The peer could not have sent this many without the credit before the last.
  auto& [header, request] = credits_[credits_sent_++ % credits_.size()];
  reap(request);
  header = {.popped = reported_ = popped_, .kind = Header::Credit};
  request = packets_->send(kChannel, std::as_bytes(std::span(&header, 1)), Content::Array);
}

std::unique_ptr<DirectTransfer> PeerChannel::start_send(const Packet& message) {
  return std::make_unique<Payload>(
      *this, payloads_->send(kChannel, message.payload, content_of(message.envelope)),
      message.payload.size());
}

std::unique_ptr<DirectTransfer> PeerChannel::start_receive(Bytes room) {
  return std::make_unique<Payload>(*this, payloads_->receive(kChannel, room), room.size());
}

void PeerChannel::say_goodbye() {
  stopping_ = true;
  static const Header kGoodbye{.kind = Header::Goodbye};
  if (sent_ == 0) return;
  const ConstBytes goodbye = std::as_bytes(std::span(&kGoodbye, 1));
  goodbye_ = packets_->send(kChannel, goodbye, Content::Array);
  if (watched_) own_close_signal_ = packets_->send(kCloseChannel, goodbye.first(1), Content::Array);
  if (payloads_) payloads_flush_ = payloads_->flush();
}

bool PeerChannel::is_delivering() const {
  return goodbye_ && (!ended_ || (payloads_flush_ && payloads_flush_->poll() == Request::Pending));
}

}  // namespace rankwise::backends::network
