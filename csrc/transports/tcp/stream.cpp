#include "transports/tcp/stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/failure.h"

namespace rankwise::transports::tcp {
namespace {

/// Before a clear header has said where its bytes go, this much is read. Up to here, copying them
/// again costs less than a second system call.
constexpr std::size_t kReadAheadBytes = std::size_t{20} << 10;
/// A clear write takes at most this much, so that the other direction gets its turn.
constexpr std::size_t kClearWriteBytes = std::size_t{2} << 20;
/// An encrypted write is one packet on loopback, and short enough for the peer to decrypt it while
/// the next is encrypted.
constexpr std::size_t kEncryptedWriteBytes = 3 * net::TlsSession::kRecordBytes;

std::string_view as_text(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// A rank has hundreds of streams, so one that is idle holds no buffer.
void release(std::string& buffer) { std::string().swap(buffer); }

}  // namespace

Stream::Stream(StreamContext& context, Fd socket, net::TlsSession::Role role)
    : context_(context), socket_(std::move(socket)), tls_(role, context.key) {
  const auto set = [this](int level, int name, int value) {
    setsockopt(socket_.get(), level, name, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // The probes make an idle link owe acknowledgements too. The transport decides when to give up.
  const auto interval = static_cast<int>(std::clamp(context.keepalive.count(), 1.0, 3600.0));
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set(IPPROTO_TCP, TCP_KEEPCNT, 127);
  epoll_event wanted{EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.ptr = this}};
  if (epoll_ctl(context.epoll.get(), EPOLL_CTL_ADD, socket_.get(), &wanted) != 0)
    throw_errno("watch a socket");
}

// Closing alone would leave it there while a child process has a copy of the descriptor.
Stream::~Stream() { epoll_ctl(context_.epoll.get(), EPOLL_CTL_DEL, socket_.get(), nullptr); }

void Stream::on_events(std::uint32_t events) {
  hung_up_ |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
  readable_ |= (events & EPOLLIN) != 0 || hung_up_;
  writable_ |= (events & EPOLLOUT) != 0 || hung_up_;
}

std::size_t Stream::receive(char* room, std::size_t size) {
  if (!readable_ || !std::exchange(may_receive_, false)) return 0;
  const ssize_t got = recv(socket_.get(), room, size, 0);
  if (got <= 0) {
    if (error_ == 0 && (got == 0 || errno != EAGAIN)) error_ = got == 0 ? kClosed : errno;
    readable_ = false;
    return 0;
  }
  // A short read has emptied the socket, but its end would not be reported a second time.
  readable_ = static_cast<std::size_t>(got) == size || hung_up_;
  ++transfers_;
  return got;
}

bool Stream::refill(std::size_t size) {
  input_ = {context_.input.get(), receive(context_.input.get(), size)};
  is_input_shared_ = true;
  return !input_.empty();
}

void Stream::keep_input() {
  if (input_.empty() && !kept_.empty()) {
    input_ = {};
    release(kept_);
  }
  if (!std::exchange(is_input_shared_, false) || input_.empty()) return;
  try {
    input_ = kept_.assign(input_);
  } catch (const std::bad_alloc&) {
    input_ = {};
    error_ = ENOMEM;
    is_lost_ = true;
  }
}

bool Stream::handshake() {
  if (tls_.is_established()) return flush();
  if (input_.empty()) refill(StreamContext::kInputBytes);
  context_.output.clear();
  try {
    tls_.handshake(input_, context_.output);
  } catch (const Error&) {
    send(context_.output);
    throw;
  }
  unsent_ += context_.output;
  return flush() && tls_.is_established();
}

std::size_t Stream::read(Bytes room, bool encrypted) {
  if (is_lost_) return 0;
  char* const to = reinterpret_cast<char*>(room.data());
  if (encrypted) {
    const std::size_t filled = tls_.decrypt(input_, {to, room.size()});
    if (filled > 0 || !refill(StreamContext::kInputBytes)) return filled;
    return tls_.decrypt(input_, {to, room.size()});
  }
  if (input_.empty()) {
    if (room.size() >= kReadAheadBytes) return receive(to, room.size());
    refill(kReadAheadBytes);
  }
  const std::size_t filled = input_.copy(to, room.size());
  input_.remove_prefix(filled);
  return filled;
}

std::size_t Stream::send(std::string_view first, std::string_view second) {
  if (!writable_ || error_ != 0) return 0;
  std::array<iovec, 2> pieces{{{const_cast<char*>(first.data()), first.size()},
                               {const_cast<char*>(second.data()), second.size()}}};
  msghdr message{};
  message.msg_iov = pieces.data();
  message.msg_iovlen = pieces.size();
  const ssize_t sent = second.empty()
                           ? ::send(socket_.get(), first.data(), first.size(), MSG_NOSIGNAL)
                           : sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) {
    error_ = errno;
    readable_ = hung_up_ = true;
  }
  writable_ = sent == std::ssize(first) + std::ssize(second);
  if (sent <= 0) return 0;
  has_written_ = true;
  ++transfers_;
  return sent;
}

void Stream::send_or_keep(std::string_view bytes) { unsent_ = bytes.substr(send(bytes)); }

bool Stream::flush() {
  if (unsent_.empty()) return true;
  sent_of_unsent_ += send(std::string_view(unsent_).substr(sent_of_unsent_));
  if (sent_of_unsent_ < unsent_.size()) return false;
  release(unsent_);
  sent_of_unsent_ = 0;
  return true;
}

std::size_t Stream::write(ConstBytes header, ConstBytes body, bool encrypted) {
  constexpr std::size_t kMostCopied = 1024;
  std::string& output = context_.output;
  output.clear();
  std::string_view head = as_text(header);
  const std::string_view text =
      as_text(body).substr(0, encrypted ? kEncryptedWriteBytes - head.size() : kClearWriteBytes);
  if (encrypted) {
    if (!context_.encrypts_arrays) output = std::exchange(head, {});
    tls_.encrypt(std::array{head, text}, output);
  } else if (text.size() <= kMostCopied) {
    output.append(head).append(text);
  } else {
    const std::size_t sent = send(head, text);
    unsent_ = head.substr(std::min(sent, head.size()));
    return sent - std::min(sent, head.size());
  }
  send_or_keep(output);
  return text.size();
}

bool Stream::was_dropped() const {
  return error_ == kClosed || error_ == ECONNRESET || error_ == EPIPE;
}

std::string Stream::error_text() const {
  return error_ == kClosed ? "Connection closed by peer" : std::generic_category().message(error_);
}

bool Stream::is_unanswered_for(Seconds time) const {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_state == TCP_ESTABLISHED && (info.tcpi_unacked > 0 || info.tcpi_probes > 0) &&
         std::chrono::milliseconds(info.tcpi_last_ack_recv) >= time;
}

}  // namespace rankwise::transports::tcp
