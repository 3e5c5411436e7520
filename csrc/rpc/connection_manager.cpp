#include "rpc/connection_manager.h"

#include <fmt/format.h>

#include "base/environment.h"

namespace rankwise::rpc {

using detail::Link;

ConnectionManager::ConnectionManager(const std::string& token, std::size_t max_message_bytes,
                                     Listener& listener)
    : key_{net::find_secret(token)},
      limit_(std::max(max_message_bytes, kLeastLimit)),
      listener_(listener) {}

int ConnectionManager::listen(const net::Endpoint& endpoint) {
  Fd socket = net::listen_on(endpoint);
  if (!socket) {
    throw RendezvousError(fmt::format("cannot listen on {}: it is in use", endpoint.describe()));
  }
  const int port = net::local_endpoint(socket).port;
  loop_->call([&] {
    server_.emplace(*loop_, std::move(socket), key_, limit_, static_cast<Service&>(*this));
  });
  return port;
}

Link ConnectionManager::connect(const net::Endpoint& endpoint, const std::string& name,
                                std::vector<int> ranks, const Deadline& deadline) {
  auto link = std::make_shared<LinkState>();
  link->name = name;
  link->ranks = std::move(ranks);
  const auto early_end = std::make_shared<std::optional<std::string>>();
  net::Client::Options options{
      .key = key_,
      .client_info = {Process::self(), env::heartbeat_timeout()},
      .max_frame = limit_,
      .notification = [this, link](std::string_view header) { deliver(link, header); },
      .ended =
          [this, link, early_end](const net::CloseInfo& close_info) {
            *early_end = close_info.reason;
            end(link, close_info.reason);
          },
      .part = [this, link](detail::Block block) { add_part(*link, std::move(block)); },
      .server_name = name};
  std::string why;
  auto client = net::Client::connect(loop_, endpoint, std::move(options), deadline, why);
  if (!client) {
    const std::string text =
        fmt::format("cannot reach {} at {}: {}", name, endpoint.describe(), why);
    if (deadline.passed()) throw TimeoutError(text, link->ranks);
    throw PeerLostError(text, link->ranks);
  }

  const std::lock_guard lock(mutex_);
  loop_->call([&] {
    link->write = [raw = client.get()](auto outgoing) { raw->send_frames(std::move(outgoing)); };
    add(link);
    if (closed_ || *early_end) end(link, early_end->value_or(""));
  });
  if (!closed_) clients_.push_back(std::move(client));
  return link;
}

std::string ConnectionManager::refusals() {
  return loop_->call([this] { return server_ ? server_->refusals() : ""; });
}

std::vector<Link> ConnectionManager::links() {
  return loop_->call([this] { return links_; });
}

void ConnectionManager::close() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(closed_, true)) return;
  loop_->call([this] {
    while (!links_.empty()) end(Link(links_.back()), "it was closed here");
    if (server_) server_->leave();
    for (const auto& client : clients_) client->leave();
  });
  clients_.clear();
  const NoInterruptScope uninterrupted;  // Connection::leave limits this wait.
  poll_until(Deadline::never(), [this] {
    return loop_->call([this] { return !server_ || !server_->has_clients(); });
  });
  loop_->call([this] { server_.reset(); });
}

void ConnectionManager::arrived(net::Peer& peer) {
  const Link link = accepted_[&peer] = std::make_shared<LinkState>();
  link->name = fmt::format("the process at {}", peer.process().describe());
  link->write = [&peer](auto outgoing) { peer.send_frames(std::move(outgoing)); };
  add(link);
}

void ConnectionManager::part(net::Peer& peer, detail::Block block) {
  add_part(*accepted_.at(&peer), std::move(block));
}

void ConnectionManager::notification(net::Peer& peer, std::string_view payload) {
  deliver(accepted_.at(&peer), payload);
}

void ConnectionManager::gone(net::Peer& peer, const net::CloseInfo& close_info) {
  end(accepted_.extract(&peer).mapped(), close_info.reason);
}

void ConnectionManager::request(net::Peer& /*peer*/, std::uint32_t /*id*/,
                                std::string_view /*payload*/) {
  throw Error("this port serves calls, and is not a store");
}

void ConnectionManager::add(const Link& link) {
  link->number = ++next_number_;
  links_.push_back(link);
}

void ConnectionManager::add_part(LinkState& link, detail::Block block) const {
  link.part_bytes += block.size();
  if (link.part_bytes > limit_) throw Error("it sent a message over the limit");
  link.parts.push_back(std::move(block));
}

void ConnectionManager::deliver(const Link& link, std::string_view header) {
  link->part_bytes = 0;
  listener_.received(link, decode<MessageHeader>(header), std::exchange(link->parts, {}));
}

void ConnectionManager::end(const Link& link, const std::string& reason) {
  if (std::erase(links_, link) == 0) return;
  link->write = nullptr;
  link->parts.clear();
  listener_.ended(link, reason);
}

}  // namespace rankwise::rpc
