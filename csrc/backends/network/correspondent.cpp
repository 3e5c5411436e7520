#include "backends/network/correspondent.h"

#include <cstring>

#include "base/process.h"

namespace rankwise::backends::network {
namespace {

constexpr int kChannel = 0;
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
  if (wire_) wire_->cut();
  lock.unlock();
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
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    wire_ = std::move(made);
    lock.unlock();
    bell_.ring();

    const bool expected = take_in(wire);
    wire.cut();
    lock.lock();
    ended_ = true;
    lock.unlock();
    if (expected) return;
    for (const Deadline unexplained(kExplanationTime); !unexplained.passed(); check_running()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    monitor_.cut_off(peer_, Failure::PeerLost, "lost its connection with", wire.trouble());
  } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): the group already knows why.
  } catch (const std::exception& error) {
    monitor_.cut_off(peer_, Failure::Other, "cannot exchange messages with", error.what());
  }
}

/// Returns true after a goodbye, and false when the wire has broken.
bool Correspondent::take_in(Wire& wire) {
  std::deque<Parcel> posted;
  for (Scratch memory;;) {
    while (posted.size() < kPosted) {
      const Bytes room{memory.hold(kParcelBytes), kParcelBytes};
      posted.push_back({std::exchange(memory, {}), wire.receive(kChannel, room)});
    }
    Request::State state{};
    while ((state = posted.front().request->wait()) == Request::Pending) {
    }
    if (state == Request::Broken) return false;
    memory = std::move(posted.front().memory);
    posted.pop_front();

    Header header;
    std::memcpy(&header, memory.data(), sizeof header);
    if (header.kind == Header::Goodbye) return true;
    std::unique_lock lock(mutex_);
    if (header.kind == Header::Receipt) {
      confirmed_ += kWindow / 2;
    } else {
      inbox_.push_back(std::exchange(memory, {}));
      if (!spares_.empty()) {
        memory = std::move(spares_.back());
        spares_.pop_back();
      }
    }
    lock.unlock();
    bell_.ring();
  }
}

bool Correspondent::try_send(const Record& record) {
  std::unique_lock lock(mutex_);
  if (!wire_ || sent_ - confirmed_ == kWindow) return false;
  lock.unlock();
  Parcel& parcel = outbox_[sent_++ % kWindow];
  reap(parcel.request);
  const Header header{record.envelope, static_cast<std::uint32_t>(record.payload.size())};
  std::byte* data = parcel.memory.hold(kHeaderBytes + header.size);
  std::memset(data, 0, kHeaderBytes);
  std::memcpy(data, &header, sizeof header);
  kernels::copy(data + kHeaderBytes, record.payload.data(), header.size);
  parcel.request = wire_->send(kChannel, {data, kHeaderBytes + header.size});
  return true;
}

std::optional<Record> Correspondent::peek() {
  const std::lock_guard lock(mutex_);
  if (inbox_.empty()) return std::nullopt;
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
  if (sent_ > 0) goodbye_ = wire_->send(kChannel, std::as_bytes(std::span(&kGoodbye, 1)));
}

bool Correspondent::is_delivering() const {
  const std::lock_guard lock(mutex_);
  return goodbye_ && !ended_;
}

}  // namespace rankwise::backends::network
