#include "net/connection.h"

#include <fmt/format.h>

#include <cerrno>
#include <vector>

#include "base/limits.h"
#include "net/address.h"

namespace rankwise::net {
namespace {

constexpr std::size_t kMaxUnsentBytes = std::size_t{8} << 20;
constexpr std::size_t kWriteBytes = std::size_t{128} << 10;
constexpr Seconds kGoodbyeTimeout{1};

/// Silence is counted in ticks of our own timer, not by the clock. When the whole job is paused the
/// timer stops too, so nobody is declared dead on waking.
constexpr int kTicksPerTimeout = 8;

struct OneFrame final : Frames {
  OneFrame(FrameKind kind, std::uint32_t id, Connection::Payload bytes)
      : header{bytes->size(), kind, id}, payload(std::move(bytes)) {
    pieces = {{reinterpret_cast<const char*>(&header), sizeof header}, *payload};
  }

  FrameHeader header;
  Connection::Payload payload;
};

struct Write {
  uv_write_t request{};
  std::string bytes;
};

}  // namespace

Connection::Connection(Loop& loop, Fd socket, TlsSession::Role role, const Key& key, Events events)
    : events_(std::move(events)),
      throttle_(role == TlsSession::Server),
      tls_(role, key),
      fd_(socket.lend()),
      tcp_(std::in_place, this),
      decoder_(kMaxHandshakeBytes),
      timer_(loop, [this] { tick(); }) {
  if (role == TlsSession::Server) tls_.save_memory();
  uv_tcp_init(loop.get(), tcp_->get());
  uv_tcp_open(tcp_->get(), fd_);
  uv_tcp_nodelay(tcp_->get(), 1);
  start_reading();
  timer_.start(kHandshakeTimeout);
  std::string_view nothing;
  if (role == TlsSession::Client) shake_hands(nothing);
}

Connection::~Connection() {
  if (tcp_) Fd::forget(fd_);
}

std::string Connection::local_address() const { return tcp_ ? bound_address(fd_) : ""; }

bool Connection::is_responsive() const { return silent_ticks_ <= kTicksPerTimeout / 4; }

void Connection::establish(std::size_t max_frame, Seconds heartbeat_timeout, Process peer) {
  peer_ = std::move(peer);
  decoder_.set_limit(max_frame);
  heartbeat_timeout_ = std::max(heartbeat_timeout, Seconds{0.05});
  last_tick_ = Clock::now();
  timer_.start(*heartbeat_timeout_ / kTicksPerTimeout);
}

template <class Step>
void Connection::attempt(Step step) {
  try {
    step();
  } catch (const std::bad_alloc&) {
    // One large frame may be the whole cause, so the loop's other connections stay.
    Loop::of(timer_.loop()).release_reserve();
    decoder_ = FrameDecoder(0);
    drop_for_lack_of_memory();
  } catch (const WrongSecret& error) {
    end({.reason = error.what(), .refused = true, .wrong_secret = true});
  } catch (const std::exception& error) {
    end({false, error.what(), true});
  }
}

void Connection::start_reading() {
  const auto allocate = [](uv_handle_t* from, std::size_t, uv_buf_t* buffer) {
    const std::span<char> room = Loop::of(from->loop).ciphertext();
    *buffer = {room.data(), room.size()};
  };
  uv_read_start(stream(), allocate, [](uv_stream_t* from, ssize_t size, const uv_buf_t* buffer) {
    const auto self = static_cast<Connection*>(from->data)->shared_from_this();
    Loop::guard(from->loop, [&] {
      if (size < 0) self->end({.reason = "its connection closed", .closed = true});
      if (size > 0)
        self->attempt([&] { self->decrypt({buffer->base, static_cast<std::size_t>(size)}); });
    });
  });
}

bool Connection::shake_hands(std::string_view& input) {
  if (!throttle_ && input.starts_with(kPlainRefusal))
    throw Error(std::string(input.substr(kPlainRefusal.size())));
  std::string output;
  try {
    tls_.handshake(input, output);
  } catch (const Error&) {
    write(std::move(output));
    throw;
  }
  write(std::move(output));
  flush();
  return tls_.is_established();
}

void Connection::decrypt(std::string_view input) {
  silent_ticks_ = 0;
  if (!tls_.is_established() && !shake_hands(input)) return;
  std::span<char> room = Loop::of(timer_.loop()).plaintext();
  if (decoder_.room().size() >= room.size()) room = decoder_.room();
  receive({room.data(), tls_.decrypt(input, room)});
}

void Connection::receive(std::string_view bytes) {
  while (tcp_ && !out_of_memory_ && !bytes.empty()) {
    if (throttle_ && unsent() > kMaxUnsentBytes) {
      held_ = bytes;
      uv_read_stop(stream());
      return;
    }
    auto frame = decoder_.feed(bytes);
    if (!frame || frame->kind == FrameKind::Ping) continue;
    // This applies while leaving too, or two ends that leave together would wait for each other.
    if (frame->kind == FrameKind::Goodbye) return end({true, "it shut down"});
    if (frame->kind == FrameKind::Eviction && heartbeat_timeout_) return end(eviction());
    if (!leaving_) events_.frame(std::move(*frame));
  }
}

void Connection::send(FrameKind kind, std::uint32_t id, std::string payload) {
  send(kind, id, std::make_shared<const std::string>(std::move(payload)));
}

void Connection::send(FrameKind kind, std::uint32_t id, Payload payload) {
  send(std::make_shared<const OneFrame>(kind, id, std::move(payload)));
}

void Connection::send(std::shared_ptr<const Frames> frames) {
  if (!tcp_ || leaving_ || out_of_memory_) return;
  queued_.push_back(std::move(frames));
  for (const std::string_view piece : queued_.back()->pieces) queued_bytes_ += piece.size();
  flush();
}

/// Encrypts and writes one batch. The next follows when that has gone, so a large message needs no
/// copy of its own and does not hold up the loop.
void Connection::flush() {
  if (!tcp_ || out_of_memory_ || !tls_.is_established() || queued_.empty() ||
      uv_stream_get_write_queue_size(stream()) > 0) {
    return;
  }
  std::vector<std::string_view> batch;
  std::size_t size = 0;
  auto frames = queued_.begin();
  while (frames != queued_.end() && size < kWriteBytes) {
    const std::string_view piece = (*frames)->pieces[next_piece_];
    batch.push_back(piece.substr(next_byte_, kWriteBytes - size));
    size += batch.back().size();
    next_byte_ += batch.back().size();
    if (next_byte_ < piece.size()) break;
    next_byte_ = 0;
    if (++next_piece_ < (*frames)->pieces.size()) continue;
    next_piece_ = 0;
    ++frames;
  }
  std::string output;
  output.reserve(size + size / 64 + 64);
  tls_.encrypt(batch, output);
  queued_bytes_ -= size;
  write(std::move(output));
  queued_.erase(queued_.begin(), frames);
}

void Connection::write(std::string bytes) {
  if (bytes.empty()) return;
  auto* write = new Write{{}, std::move(bytes)};
  write->request.data = write;
  const uv_buf_t buffer{write->bytes.data(), write->bytes.size()};
  // A failed write is left for the reading side to find: a goodbye may still be unread.
  const auto done = [](uv_write_t* request, int) {
    auto* self = static_cast<Connection*>(request->handle->data);
    delete static_cast<Write*>(request->data);
    if (self != nullptr) Loop::guard(self->stream()->loop, [self] { self->wrote(); });
  };
  if (uv_write(&write->request, stream(), &buffer, 1, done) != 0) delete write;
}

void Connection::wrote() {
  flush();
  if (!held_ || unsent() > kMaxUnsentBytes) return;
  const auto self = shared_from_this();
  const std::string held = *std::exchange(held_, std::nullopt);
  start_reading();
  silent_ticks_ = 0;
  attempt([&] { receive(held); });
}

void Connection::leave() {
  if (leaving_ || out_of_memory_) return;
  send(FrameKind::Goodbye);
  leaving_ = true;
  timer_.start(tls_.is_established() ? kGoodbyeTimeout : Seconds{0});
}

void Connection::drop_for_lack_of_memory() {
  out_of_memory_ = true;
  timer_.start(Seconds{0});
}

void Connection::tick() {
  if (!tcp_) return;
  const auto self = shared_from_this();
  if (out_of_memory_) {
    return end({false, "this process dropped the connection: " + explain_errno(ENOMEM), true});
  }
  if (leaving_) return end({true, "it was closed here"});
  if (!heartbeat_timeout_) return end({false, "it did not finish the rankwise handshake"});
  note_pause();
  // While reading is stopped the peer's heartbeats are not seen, so reading our output counts as
  // one.
  if (held_ && unsent() < unsent_at_tick_) silent_ticks_ = 0;
  if (silent_ticks_ > 1 && peer_.is_in_debugger()) silent_ticks_ = 0;
  if (++silent_ticks_ > kTicksPerTimeout) {
    send(FrameKind::Eviction);  // A stopped process finds it when it wakes.
    return end(
        {false, fmt::format("it sent no heartbeat for {:g} s", heartbeat_timeout_->count())});
  }
  send(FrameKind::Ping);
  unsent_at_tick_ = unsent();
  timer_.start(*heartbeat_timeout_ / kTicksPerTimeout);
}

void Connection::note_pause() {
  const auto now = Clock::now();
  if (now - std::exchange(last_tick_, now) > *heartbeat_timeout_ / 2) {
    just_woke_ = Deadline(*heartbeat_timeout_);
  }
}

CloseInfo Connection::eviction() {
  const double limit = heartbeat_timeout_->count();
  note_pause();
  // A server that has kept running decides who is lost, and so blames the client.
  if (throttle_ && just_woke_.passed()) {
    return {false, fmt::format("no heartbeat reached it for {:g} s", limit)};
  }
  return {.reason = fmt::format("this process sent no heartbeat for {:g} s", limit),
          .evicted = true};
}

void Connection::end(CloseInfo close_info) {
  if (!tcp_) return;
  if (heartbeat_timeout_) {
    note_pause();
    close_info.timely = is_responsive() && just_woke_.passed();
    close_info.heartbeat_timeout = *heartbeat_timeout_;
  }
  Fd::forget(fd_);
  tcp_.reset();
  queued_.clear();
  events_.ended(leaving_ ? CloseInfo{true, "it was closed here"} : close_info);
}

}  // namespace rankwise::net
