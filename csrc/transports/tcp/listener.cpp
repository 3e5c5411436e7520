#include "transports/tcp/listener.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/failure.h"

namespace rankwise::transports::tcp {

Listener::Listener(StreamContext& context, const std::string& address,
                   std::function<void(const Hello&, std::unique_ptr<Stream>)> adopt)
    : context_(context),
      adopt_(std::move(adopt)),
      socket_(net::listen_on({address, 0})),
      endpoint_{address, net::local_endpoint(socket_).port} {
  epoll_event wanted{EPOLLIN | EPOLLET, {.ptr = this}};
  if (epoll_ctl(context.epoll.get(), EPOLL_CTL_ADD, socket_.get(), &wanted) != 0)
    throw_errno("listen on " + address);
}

int Listener::accept_all(std::size_t expected) {
  constexpr std::size_t kMostStrangers = 32;
  for (;;) {
    Fd socket(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) return errno == EMFILE || errno == ENFILE ? errno : 0;
    if (callers_.size() >= expected + kMostStrangers) drop_one();
    callers_.push_back(
        {std::make_unique<Stream>(context_, std::move(socket), net::TlsSession::Server)});
    if (!greet(callers_.back())) callers_.pop_back();
  }
}

/// A caller that has got an answer has shown the key, so the oldest without one goes first. A rank
/// that is dropped calls again.
void Listener::drop_one() {
  const auto silent = std::ranges::find_if(
      callers_, [](const Caller& caller) { return !caller.stream->has_written(); });
  callers_.erase(silent != callers_.end() ? silent : callers_.begin());
}

/// Returns whether the caller must be kept.
bool Listener::greet(Caller& caller) {
  const auto hello = std::as_writable_bytes(std::span(&caller.hello, 1));
  Stream& stream = *caller.stream;
  try {
    for (std::uint64_t before = ~stream.transfers();
         caller.hello_bytes < hello.size() && before != stream.transfers();) {
      before = stream.transfers();
      const Stream::Reading reading(stream);
      if (stream.handshake())
        caller.hello_bytes += stream.read(hello.subspan(caller.hello_bytes), true);
    }
  } catch (const Error&) {
    return false;
  }
  if (caller.hello_bytes < hello.size()) return !stream.has_failed();
  adopt_(caller.hello, std::move(caller.stream));
  return false;
}

void Listener::advance() {
  std::erase_if(callers_, [this](Caller& caller) {
    return caller.stream->may_have_input() && !greet(caller);
  });
}

void Listener::drop_overdue() {
  std::erase_if(callers_, [](const Caller& caller) { return caller.deadline.passed(); });
}

}  // namespace rankwise::transports::tcp
