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

}  // namespace

PeerChannel::PeerChannel(int peer, Connector& connector, Monitor& monitor, EventCount& event_count)
    : peer_(peer), monitor_(monitor), event_count_(event_count) {
  static_assert(sizeof(Header) <= kHeaderBytes);
  thread_ = start_thread("rankwise-peer", [this, &connector] { serve(connector); });
}

PeerChannel::~PeerChannel() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  Connection* connection = connection_.get();
  lock.unlock();
  if (connection != nullptr) connection->abort();
  thread_.join();
}

void PeerChannel::check_running() const {
  const bool gone = monitor_.gone(peer_);
  const std::lock_guard lock(mutex_);
  if (stopping_ || gone) throw Stopped{};
}

void PeerChannel::serve(Connector& connector) {
  try {
    auto made = std::move(connector.connect({&peer_, 1}, [this](int) { check_running(); }).front());
    Connection& connection = *made;
    const bool watched = connection.watch([this](int channel) { on_receive(channel); });
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    connection_ = std::move(made);
    watched_ = watched;
    lock.unlock();
    event_count_.notify();

    if (watched) leave_to_callers(connection);
    while (last_ != Goodbye && last_ != Broken) last_ = receive_next(&Request::wait);
    connection.abort();
    lock.lock();
    ended_ = true;
    lock.unlock();
    if (last_ == Goodbye) return;
    for (const Deadline unexplained(kGracePeriod); !unexplained.passed(); check_running()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    monitor_.connection_failed(peer_, Failure::PeerLost, "lost its connection with",
                               connection.error_text());
  } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): the group already knows why.
  } catch (const std::exception& error) {
    monitor_.connection_failed(peer_, Failure::Other, "cannot exchange messages with",
                               error.what());
  }
}

void PeerChannel::on_receive(int channel) {
  if (channel != kCloseChannel) return event_count_.notify();
  const std::lock_guard lock(mutex_);
  close_signalled_ = true;
  signalled_.notify_one();
}

/// Returns when the peer has knocked, or the wire has broken.
void PeerChannel::leave_to_callers(Connection& connection) {
  const auto allow_polling = [this](bool allowed) {
    const std::lock_guard lock(receiving_);
    polled_ = allowed;
  };
  allow_polling(true);
  std::byte unused{};
  const auto close_signal = connection.receive(kCloseChannel, {&unused, 1});
  event_count_.notify();
  if (close_signal->poll() == Request::Pending) {
    std::unique_lock lock(mutex_);
    signalled_.wait(lock, [this] { return close_signalled_; });
  }
  allow_polling(false);
}

/// Returns whether `enough()`, which runs under the lock, after taking in what that needs.
template <class Enough>
bool PeerChannel::poll_until(Enough enough) {
  const auto has_enough = [&] {
    const std::lock_guard lock(mutex_);
    return enough();
  };
  const std::lock_guard lock(receiving_);
  while (!has_enough()) {
    if (!polled_ || last_ == Goodbye || last_ == Broken) return false;
    if ((last_ = receive_next(&Request::poll)) == Nothing) return false;
  }
  return true;
}

PeerChannel::ReceiveResult PeerChannel::receive_next(Request::State (Request::*look)()) {
  while (posted_.size() < kPosted) {
    Scratch memory;
    if (const std::lock_guard lock(mutex_); !spares_.empty()) {
      memory = std::move(spares_.back());
      spares_.pop_back();
    }
    const Bytes room{memory.hold(kBufferBytes), kBufferBytes};
    posted_.push_back({std::move(memory), connection_->receive(kChannel, room)});
  }
  const Request::State state = (*posted_.front().request.*look)();
  if (state != Request::Done) return state == Request::Broken ? Broken : Nothing;
  Scratch memory = std::move(posted_.front().memory);
  posted_.pop_front();

  Header header;
  std::memcpy(&header, memory.data(), sizeof header);
  if (header.kind == Header::Goodbye) return Goodbye;
  std::unique_lock lock(mutex_);
  if (header.kind == Header::Credit) {
    confirmed_ += kWindow / 2;
    spares_.push_back(std::move(memory));
  } else {
    received_.push_back(std::move(memory));
  }
  lock.unlock();
  event_count_.notify();
  return Something;
}

bool PeerChannel::try_send(const Packet& packet) {
  if (!poll_until([this] { return connection_ && sent_ - confirmed_ < kWindow; })) return false;
  PacketBuffer& buffer = sending_[sent_++ % kWindow];
  reap(buffer.request);
  const Header header{packet.envelope, static_cast<std::uint32_t>(packet.payload.size())};
  std::byte* data = buffer.memory.hold(kHeaderBytes + header.size);
  std::memset(data, 0, kHeaderBytes);
  std::memcpy(data, &header, sizeof header);
  kernels::copy(data + kHeaderBytes, packet.payload.data(), header.size);
  buffer.request = connection_->send(kChannel, {data, kHeaderBytes + header.size});
  buffer.request->poll();  // If it has not all gone, that leaves the rest to the transport.
  return true;
}

std::optional<Packet> PeerChannel::peek() {
  if (!poll_until([this] { return !received_.empty(); })) return std::nullopt;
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
  if (++popped_ % (kWindow / 2) != 0) return;
  // The peer could not have sent this many without the receipt before the last.
  std::unique_ptr<Request>& credit = credits_[popped_ / (kWindow / 2) % 2];
  reap(credit);
  static const Header kCredit{.kind = Header::Credit};
  credit = connection_->send(kChannel, std::as_bytes(std::span(&kCredit, 1)));
}

void PeerChannel::say_goodbye() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  static const Header kGoodbye{.kind = Header::Goodbye};
  if (sent_ == 0) return;
  const ConstBytes goodbye = std::as_bytes(std::span(&kGoodbye, 1));
  goodbye_ = connection_->send(kChannel, goodbye);
  if (watched_) own_close_signal_ = connection_->send(kCloseChannel, goodbye.first(1));
}

bool PeerChannel::is_delivering() const {
  const std::lock_guard lock(mutex_);
  return goodbye_ && !ended_;
}

}  // namespace rankwise::backends::network
