#include "store/server.h"

#include <thread>

#include "store/service.h"

namespace rankwise::store {

struct Server::State {
  State(net::Loop& loop, Fd listener, std::string token, bool rank_0_hosts, const JoinRequest& host)
      : service(loop, rank_0_hosts, host),
        server(loop, std::move(listener), std::move(token), kMaxFrameBytes, service) {}

  Service service;
  net::Server server;
};

Server::Server(Fd listener, std::string token, bool rank_0_hosts, const JoinRequest& host)
    : port_(net::local_endpoint(listener).port) {
  loop_.call([&] {
    state_ =
        std::make_unique<State>(loop_, std::move(listener), std::move(token), rank_0_hosts, host);
  });
}

Server::~Server() {
  loop_.call([this] { state_->server.leave(); });
  // Each connection bounds its own goodbye.
  while (loop_.call([this] { return state_->server.has_clients(); })) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  loop_.call([this] { state_.reset(); });
}

void Server::linger(Seconds limit) {
  poll_until(Deadline(limit),
             [this] { return loop_.call([this] { return !state_->service.in_use(); }); });
}

}  // namespace rankwise::store
