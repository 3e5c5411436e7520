#include "store/server.h"

#include <algorithm>

namespace rankwise::store {

bool Router::in_use() const {
  const auto is_joining = [this](net::Peer* peer) { return coordinator_.is_joining(*peer); };
  return coordinator_.in_use() || !std::ranges::all_of(other_processes_, is_joining);
}

void Router::arrived(net::Peer& peer) {
  if (peer.process() != self_) other_processes_.insert(&peer);
}

void Router::request(net::Peer& peer, std::uint32_t id, std::string_view payload) {
  using coordinator::Topic;
  Reader in(payload);
  const auto topic = in.get<Topic>();
  if (topic != Topic::Keys && topic != Topic::Post && topic != Topic::PostOnDisconnect) {
    return coordinator_.request(peer, id, topic, in);
  }
  auto request = in.get<KeyRequest>();
  request.validate();
  if (topic == Topic::Keys) return keys_.request(peer, id, std::move(request));
  topic == Topic::Post ? keys_.post(request) : keys_.post_on_disconnect(peer, request);
  peer.reply(id);
}

void Router::cancel(net::Peer& peer, std::uint32_t id) {
  keys_.cancel(peer, id);
  coordinator_.cancel(peer, id);
}

void Router::notification(net::Peer& peer, std::string_view payload) {
  coordinator_.notification(peer, Reader(payload));
}

void Router::gone(net::Peer& peer, const net::CloseInfo& close_info) {
  keys_.forget(peer);
  coordinator_.forget(peer, close_info);
  other_processes_.erase(&peer);
}

Server::Server(Fd listener, net::Key key, bool rank_0_hosts, const coordinator::JoinRequest& host,
               std::shared_ptr<net::Loop> loop)
    : port_(net::local_endpoint(listener).port), loop_(std::move(loop)) {
  loop_->call([&] {
    auto router = std::make_unique<Router>(*loop_, rank_0_hosts, host);
    server_ = std::make_unique<net::Server>(*loop_, std::move(listener), std::move(key),
                                            coordinator::kMaxFrameBytes, *router);
    router_ = std::move(router);
  });
}

Server::~Server() {
  coordinator::shut_down(*loop_, router_->coordinator(), *server_);
  loop_->call([this] {
    server_.reset();
    router_.reset();
  });
}

std::string Server::refusals() {
  return loop_->call([this] { return server_->refusals(); });
}

bool Server::in_use() {
  return loop_->call([this] { return router_->in_use(); });
}

void Server::linger(Seconds limit) {
  poll_until(Deadline(limit), [this] { return !in_use(); });
}

}  // namespace rankwise::store
