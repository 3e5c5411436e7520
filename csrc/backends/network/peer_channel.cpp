#include "backends/network/peer_channel.h"

#include <cstring>

#include "base/process.h"

namespace rankwise::backends::network {
namespace {

constexpr int kChannel = 0;
constexpr int kKnockChannel = 1;
constexpr std::size_t kHeaderBytes = kernels::kCacheLine;
constexpr std::size_t kParcelBytes = kHeaderBytes + Correspondent::kMaxPayload;

/// Frees a send that the peer is known to have received.
void reap(std::unique_ptr<Request>& send) {
  while (send && send->wait() == Request::Pending) {
  }
  send.reset();
}

}  // namespace

Correspondent::Correspondent(int peer, Dialer& dialer, Monitor& monitor, Bell& bell)
    : peer_(peer), monitor_(monitor), bell_(bell) {
  static_assert(sizeof(Header) <= kHeaderBytes);
  thread_ = start_thread("rankwise-peer", [this, &dialer] { serve(dialer); });
}

Correspondent::~Correspondent() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  Wire* wire = wire_.get();
  lock.unlock();
  if (wire != nullptr) wire->cut();
  thread_.join();
}

void Correspondent::check_running() const {
  const bool gone = monitor_.gone(peer_);
  const std::lock_guard lock(mutex_);
  if (stopping_ || gone) throw Stopped{};
}

void Correspondent::serve(Dialer& dialer) {
  try {
    auto made = std::move(dialer.dial({&peer_, 1}, [this](int) { check_running(); }).front());
    Wire& wire = *made;
    const bool watched = wire.watch([this](int channel) { hear(channel); });
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    wire_ = std::move(made);
    watched_ = watched;
    lock.unlock();
    bell_.ring();

    if (watched) leave_to_callers(wire);
    while (last_ != Goodbye && last_ != Broken) last_ = take_in(&Request::wait);
    wire.cut();
    lock.lock();
    ended_ = true;
    lock.unlock();
    if (last_ == Goodbye) return;
    for (const Deadline unexplained(kExplanationTime); !unexplained.passed(); check_running()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    monitor_.cut_off(peer_, Failure::PeerLost, "lost its connection with", wire.trouble());
  } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): the group already knows why.
  } catch (const std::exception& error) {
    monitor_.cut_off(peer_, Failure::Other, "cannot exchange messages with", error.what());
  }
}

void Correspondent::hear(int channel) {
  if (channel != kKnockChannel) return bell_.ring();
  const std::lock_guard lock(mutex_);
  knock_ = true;
  knocked_.notify_one();
}

/// Returns when the peer has knocked, or the wire has broken.
void Correspondent::leave_to_callers(Wire& wire) {
  const auto allow_polling = [this](bool allowed) {
    const std::lock_guard lock(intake_);
    polled_ = allowed;
  };
  allow_polling(true);
  std::byte unused{};
  const auto knock = wire.receive(kKnockChannel, {&unused, 1});
  bell_.ring();
  if (knock->poll() == Request::Pending) {
    std::unique_lock lock(mutex_);
    knocked_.wait(lock, [this] { return knock_; });
  }
  allow_polling(false);
}

/// Returns whether `enough()`, which runs under the lock, after taking in what that needs.
template <class Enough>
bool Correspondent::poll_until(Enough enough) {
  const auto has_enough = [&] {
    const std::lock_guard lock(mutex_);
    return enough();
  };
  const std::lock_guard lock(intake_);
  while (!has_enough()) {
    if (!polled_ || last_ == Goodbye || last_ == Broken) return false;
    if ((last_ = take_in(&Request::poll)) == Nothing) return false;
  }
  return true;
}

Correspondent::Intake Correspondent::take_in(Request::State (Request::*look)()) {
  while (posted_.size() < kPosted) {
    Scratch memory;
    if (const std::lock_guard lock(mutex_); !spares_.empty()) {
      memory = std::move(spares_.back());
      spares_.pop_back();
    }
    const Bytes room{memory.hold(kParcelBytes), kParcelBytes};
    posted_.push_back({std::move(memory), wire_->receive(kChannel, room)});
  }
  const Request::State state = (*posted_.front().request.*look)();
  if (state != Request::Done) return state == Request::Broken ? Broken : Nothing;
  Scratch memory = std::move(posted_.front().memory);
  posted_.pop_front();

  Header header;
  std::memcpy(&header, memory.data(), sizeof header);
  if (header.kind == Header::Goodbye) return Goodbye;
  std::unique_lock lock(mutex_);
  if (header.kind == Header::Receipt) {
    confirmed_ += kWindow / 2;
    spares_.push_back(std::move(memory));
  } else {
    inbox_.push_back(std::move(memory));
  }
  lock.unlock();
  bell_.ring();
  return Something;
}

bool Correspondent::try_send(const Record& record) {
  if (!poll_until([this] { return wire_ && sent_ - confirmed_ < kWindow; })) return false;
  Parcel& parcel = outbox_[sent_++ % kWindow];
  reap(parcel.request);
  const Header header{record.envelope, static_cast<std::uint32_t>(record.payload.size())};
  std::byte* data = parcel.memory.hold(kHeaderBytes + header.size);
  std::memset(data, 0, kHeaderBytes);
  std::memcpy(data, &header, sizeof header);
  kernels::copy(data + kHeaderBytes, record.payload.data(), header.size);
  parcel.request = wire_->send(kChannel, {data, kHeaderBytes + header.size});
  parcel.request->poll();  // If it has not all gone, that leaves the rest to the transport.
  return true;
}

std::optional<Record> Correspondent::peek() {
  if (!poll_until([this] { return !inbox_.empty(); })) return std::nullopt;
  const std::lock_guard lock(mutex_);
  Header header;
  std::memcpy(&header, inbox_.front().data(), sizeof header);
  return Record{header.envelope, {inbox_.front().data() + kHeaderBytes, header.size}};
}

void Correspondent::pop() {
  std::unique_lock lock(mutex_);
  spares_.push_back(std::move(inbox_.front()));
  inbox_.pop_front();
  lock.unlock();
  if (++popped_ % (kWindow / 2) != 0) return;
  // The peer could not have sent this many without the receipt before the last.
  std::unique_ptr<Request>& receipt = receipts_[popped_ / (kWindow / 2) % 2];
  reap(receipt);
  static const Header kReceipt{.kind = Header::Receipt};
  receipt = wire_->send(kChannel, std::as_bytes(std::span(&kReceipt, 1)));
}

void Correspondent::say_goodbye() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  static const Header kGoodbye{.kind = Header::Goodbye};
  if (sent_ == 0) return;
  const ConstBytes goodbye = std::as_bytes(std::span(&kGoodbye, 1));
  goodbye_ = wire_->send(kChannel, goodbye);
  if (watched_) own_knock_ = wire_->send(kKnockChannel, goodbye.first(1));
}

bool Correspondent::is_delivering() const {
  const std::lock_guard lock(mutex_);
  return goodbye_ && !ended_;
}

}  // namespace rankwise::backends::network
