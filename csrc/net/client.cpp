#include "net/client.h"

#include <fmt/format.h>

#include "base/failure.h"
#include "net/address.h"

namespace rankwise::net {
namespace {

/// How long a live server gets for a step that needs no waiting, whatever the caller's deadline.
constexpr Seconds kAnswerTime{2};

}  // namespace

Client::Client(std::shared_ptr<Loop> loop, Fd socket, Options options)
    : loop_(std::move(loop)),
      options_(std::move(options)),
      local_address_(local_endpoint(socket).host) {
  loop_->call([&] {
    connection_ = std::make_shared<Connection>(
        *loop_, std::move(socket), TlsSession::Client, options_.key,
        Connection::Events{[this](Frame&& frame) { receive(std::move(frame)); },
                           [this](const CloseInfo& close_info) { ended(close_info); }});
    connection_->send(FrameKind::Hello, 0, options_.client_info.hello());
  });
}

Client::~Client() {
  close();
  loop_->call([this] { connection_.reset(); });
}

std::unique_ptr<Client> Client::connect(std::shared_ptr<Loop> loop, const Endpoint& server,
                                        Options options, const Deadline& deadline,
                                        std::string& why) {
  Fd socket = connect_to(server, deadline, why);
  if (!socket) return nullptr;
  std::string remote_address = peer_address(socket.get());
  std::unique_ptr<Client> client(
      new Client(std::move(loop), std::move(socket), std::move(options)));
  client->remote_address_ = std::move(remote_address);

  std::unique_lock lock(client->mutex_);
  wait_on(client->changed_, lock, Deadline(std::max<Seconds>(deadline.left(), kAnswerTime)),
          [&] { return client->established_ || client->close_info_; });
  const bool established = client->established_;
  const std::optional<CloseInfo> close_info = client->close_info_;
  lock.unlock();

  if (established) return client;
  why = close_info ? close_info->reason : "it does not answer as rankwise would";
  if (!close_info || !close_info->refused) return nullptr;
  const std::string problem =
      fmt::format("cannot use {} at {}: {}", client->options_.server_name, server.describe(), why);
  if (close_info->wrong_secret) throw WrongSecret(problem + ". " + advise_on_secret(server.host));
  throw RendezvousError(problem);
}

std::unique_ptr<Client> Client::start(std::shared_ptr<Loop> loop, const Endpoint& server,
                                      Options options) {
  Fd socket;
  if (begin_connecting(server, socket) != 0) return nullptr;
  return std::unique_ptr<Client>(
      new Client(std::move(loop), std::move(socket), std::move(options)));
}

bool Client::is_open() {
  const std::lock_guard lock(mutex_);
  return established_ && !close_info_;
}

std::optional<CloseInfo> Client::close_info() {
  const std::lock_guard lock(mutex_);
  return close_info_;
}

void Client::welcomed(Process server) {
  connection_->establish(options_.max_frame, options_.client_info.heartbeat_timeout,
                         std::move(server));
  const std::lock_guard lock(mutex_);
  established_ = true;
  changed_.notify_all();
}

void Client::receive(Frame&& frame) {
  if (frame.kind == FrameKind::Welcome) return welcomed(decode<Process>(frame.payload));
  if (frame.kind == FrameKind::Notification) {
    if (options_.notification) options_.notification(frame.payload);
    return;
  }
  if (frame.kind == FrameKind::Part && options_.part) return options_.part(std::move(frame.block));
  const std::lock_guard lock(mutex_);
  if (const auto waiter = replies_.find(frame.id); waiter != replies_.end()) {
    waiter->second = std::move(frame);
    changed_.notify_all();
  }
}

void Client::ended(const CloseInfo& close_info) {
  std::unique_lock lock(mutex_);
  const bool unexpected = established_ && !closing_;
  lock.unlock();
  // The owner is told first, so a request that fails next finds the cause already recorded.
  if (unexpected && options_.ended) options_.ended(close_info);
  lock.lock();
  close_info_ = close_info;
  changed_.notify_all();
}

void Client::send(FrameKind kind, std::uint32_t id, std::string payload) {
  loop_->post([this, kind, id, shared = std::make_shared<const std::string>(std::move(payload))] {
    connection_->send(kind, id, shared);
  });
}

void Client::notify(std::string notification) {
  send(FrameKind::Notification, 0, std::move(notification));
}

std::string Client::call(std::string request, const Deadline& deadline,
                         const std::function<void()>& check) {
  std::unique_lock lock(mutex_);
  const std::uint32_t id = ++next_id_;
  std::optional<Frame>& reply = replies_[id];
  const auto answered = [&] { return reply || close_info_; };
  send(FrameKind::Request, id, std::move(request));
  try {
    while (!wait_on(changed_, lock, Deadline(deadline.slice()), answered) && !deadline.passed()) {
      lock.unlock();
      check_interrupt();
      if (check) check();
      lock.lock();
    }
    if (!answered()) {
      send(FrameKind::Cancel, id);
      wait_on(changed_, lock, Deadline(kAnswerTime), answered);
    }
  } catch (...) {
    send(FrameKind::Cancel, id);
    if (!lock) lock.lock();
    replies_.erase(id);
    throw;
  }

  std::optional<Frame> frame = std::move(reply);
  replies_.erase(id);
  if (!frame && close_info_) throw Disconnected(*close_info_);
  if (!frame) {
    throw TimeoutError(
        fmt::format("the store did not answer within {:g} s", deadline.timeout().count()));
  }
  if (frame->kind == FrameKind::Rejection) decode<Failure>(frame->payload).raise();
  return std::move(frame->payload);
}

void Client::close() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  if (!established_) return;
  loop_->post([this] { connection_->leave(); });
  changed_.wait(lock,
                [this] { return close_info_.has_value(); });  // Connection::leave limits this wait.
}

}  // namespace rankwise::net
