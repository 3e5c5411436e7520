#include "net/server.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/limits.h"
#include "base/log.h"
#include "net/address.h"

namespace rankwise::net {
namespace {

/// How long clients wait for a descriptor to become free, before they are refused.
constexpr Seconds kShortageTime{2};
constexpr int kAcceptsPerTurn = 32;
constexpr std::size_t kMostRefusalsKept = 8;

Fd open_spare() {
  Fd spare(eventfd(0, EFD_CLOEXEC));
  if (!spare) throw_errno("start a server");
  return spare;
}

}  // namespace

std::string Peer::refusals() const { return server_ != nullptr ? server_->refusals() : ""; }

void Peer::reply(std::uint32_t id, Connection::Payload payload) {
  send(FrameKind::Reply, id, std::move(payload));
}

void Peer::reply(std::uint32_t id, std::string payload) {
  reply(id, std::make_shared<const std::string>(std::move(payload)));
}

void Peer::reject(std::uint32_t id, const Failure& failure) {
  send(FrameKind::Rejection, id, std::make_shared<const std::string>(encode(failure)));
}

void Peer::notify(Connection::Payload payload) {
  send(FrameKind::Notification, 0, std::move(payload));
}

void Service::part(Peer& /*peer*/, detail::Block /*block*/) {
  throw Error("it sent an unexpected frame");
}

// The listener is polled rather than given to libuv, which drops clients without a word when
// descriptors run out.
Server::Server(Loop& loop, Fd listener, Key key, std::size_t max_frame, Service& service)
    : loop_(loop),
      key_(std::move(key)),
      max_frame_(max_frame),
      service_(service),
      spare_(open_spare()),
      listener_(std::move(listener)),
      poll_(std::in_place, this),
      retry_accept_(loop, [this] { watch_listener(); }) {
  uv_poll_init(loop.get(), poll_->get(), listener_.get());
  watch_listener();
}

void Server::leave() {
  poll_.reset();
  listener_ = {};
  for (const auto& [key, peer] : peers_) peer->connection_->leave();
}

std::string Server::refusals() const {
  if (refused_.empty()) return {};
  std::vector<std::string> names;
  for (const auto& [address, name] : refused_)
    names.push_back(fmt::format("{} (which calls itself {})", address, name));
  return fmt::format(
      " A different token or key was refused from {}. Every host needs the same RANKWISE_TOKEN, or "
      "a copy of one key file.",
      fmt::join(names, ", "));
}

void Server::watch_listener() {
  if (!poll_) return;
  uv_poll_start(poll_->get(), UV_READABLE, [](uv_poll_t* poll, int, int) {
    Loop::guard(poll->loop, [poll] { static_cast<Server*>(poll->data)->accept_all(); });
  });
}

void Server::accept_all() {
  limit_strangers();
  // The loop reads what these clients have sent before it takes more.
  for (int accepted = 0;; ++accepted) {
    if (accepted == kAcceptsPerTurn) return;
    const int socket = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) break;
    shortage_.reset();
    admit(Fd(socket));
  }
  if (errno != EMFILE && errno != ENFILE) return;
  const std::string problem = explain_errno(errno);
  uv_poll_stop(poll_->get());
  retry_accept_.start(Seconds{0.1});
  if (!std::exchange(warned_, true))
    log::write(log::Warning, "a server's clients wait: " + problem);
  if (!shortage_) shortage_.emplace(kShortageTime);
  // Strangers that hold descriptors are dropped soon, and must not get a client refused.
  if (shortage_->passed() && unproven_.empty()) {
    refuse_waiting("its process cannot take another connection: " + problem);
  }
}

/// Silent strangers must not take the descriptors that the job needs. A rank speaks at once, and
/// calls again if it is dropped.
void Server::limit_strangers() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const std::size_t most = std::clamp<rlim_t>(limit.rlim_cur / 8, kAcceptsPerTurn, 1024);
  for (auto next = unproven_.begin(); unproven_.size() > most && next != unproven_.end();) {
    Peer* const peer = *next++;
    if (peer->connection_->has_seen_key()) continue;
    unproven_.erase(*peer->unproven_);
    peers_.erase(peer);
  }
}

void Server::refuse_waiting(std::string_view reason) {
  const std::string text = std::string(kPlainRefusal).append(reason);
  spare_ = {};
  while (const Fd client{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    // Closing a socket with unread input would reset the connection.
    std::array<char, kMaxHandshakeBytes> unread;
    ::recv(client.get(), unread.data(), unread.size(), MSG_DONTWAIT);
    ::send(client.get(), text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }
  spare_ = Fd(eventfd(0, EFD_CLOEXEC));
}

void Server::admit(Fd socket) {
  auto owned = std::make_unique<Peer>();
  Peer* peer = owned.get();
  peer->server_ = this;
  const auto ended = [this, peer,
                      address = peer_address(socket.get())](const CloseInfo& close_info) {
    if (peer->unproven_) {
      unproven_.erase(*peer->unproven_);
    } else {
      service_.gone(*peer, close_info);
    }
    if (close_info.wrong_secret) {
      if (refused_.size() == kMostRefusalsKept) refused_.erase(refused_.begin());
      refused_[address] = peer->connection_->claimed_name();
    }
    peers_.erase(peer);
  };
  try {
    peer->connection_ = std::make_shared<Connection>(
        loop_, std::move(socket), TlsSession::Server, key_,
        Connection::Events{[this, peer](Frame&& frame) { handle(*peer, frame); }, ended});
  } catch (const Error& error) {
    return log::write(log::Warning, std::string("a server has dropped a client: ") + error.what());
  }
  peer->unproven_ = unproven_.insert(unproven_.end(), peer);
  peers_.emplace(peer, std::move(owned));
}

void Server::greet(Peer& peer, const Frame& frame) {
  if (frame.kind != FrameKind::Hello) throw Error("it skipped the handshake");
  const ClientInfo client_info = ClientInfo::from_hello(frame.payload);
  peer.connection_->send(FrameKind::Welcome, 0, encode(Process::self()));
  peer.connection_->establish(max_frame_, client_info.heartbeat_timeout, client_info.process);
  peer.process_ = client_info.process;
  unproven_.erase(*std::exchange(peer.unproven_, std::nullopt));
  service_.arrived(peer);
}

void Server::handle(Peer& peer, Frame& frame) {
  if (peer.unproven_) return greet(peer, frame);
  if (frame.kind == FrameKind::Cancel) return service_.cancel(peer, frame.id);
  if (frame.kind == FrameKind::Notification) return service_.notification(peer, frame.payload);
  if (frame.kind == FrameKind::Part) return service_.part(peer, std::move(frame.block));
  if (frame.kind != FrameKind::Request) throw Error("it sent an unexpected frame");
  try {
    service_.request(peer, frame.id, frame.payload);
  } catch (const std::exception&) {
    peer.reject(frame.id, Failure::current());
  }
}

}  // namespace rankwise::net
