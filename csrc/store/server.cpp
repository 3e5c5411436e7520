#include "store/server.h"

#include <algorithm>
#include <thread>
#include <unordered_set>

#include "net/server.h"
#include "store/key_service.h"
#include "store/registry.h"

namespace rankwise::store {

class Server::Service final : public net::Service {
 public:
  Service(net::Loop& loop, Fd listener, std::string token, bool rank_0_hosts)
      : registry_(loop, rank_0_hosts),
        server_(loop, std::move(listener), std::move(token), kMaxFrameBytes, *this) {}

  net::Server& server() { return server_; }

  bool in_use() const {
    return registry_.in_use() || std::ranges::any_of(outsiders_, [this](net::Peer* peer) {
             return !registry_.is_joining(*peer);
           });
  }

  void arrived(net::Peer& peer) override {
    if (peer.process() != self_) outsiders_.insert(&peer);
  }

  void request(net::Peer& peer, std::uint32_t id, std::string_view payload) override {
    Reader in(payload);
    switch (in.get<Topic>()) {
      case Topic::Keys:
        return keys_.request(peer, id, in.get<Request>());
      case Topic::Join:
        return registry_.join(peer, id, in.get<Card>());
      case Topic::Meet:
        return registry_.attend(peer, id, in.get<Attendance>());
      case Topic::RollCall:
        return registry_.call_roll(peer, id, in.get<std::string>());
      case Topic::Identify:
        return peer.reply(id, encode(registry_.identify(peer, in.get<std::vector<int>>())));
    }
    throw Error("the store's server does not know this request; it may be an older version");
  }

  void cancel(net::Peer& peer, std::uint32_t id) override {
    keys_.cancel(peer, id);
    registry_.cancel(peer, id);
  }

  void notice(net::Peer& peer, std::string_view payload) override {
    registry_.relay(peer, decode<Notice>(payload));
  }

  void gone(net::Peer& peer, const net::Ending& ending) override {
    keys_.forget(peer);
    registry_.forget(peer, ending);
    outsiders_.erase(&peer);
  }

 private:
  Process self_ = Process::self();
  std::unordered_set<net::Peer*> outsiders_;
  KeyService keys_;
  Registry registry_;
  net::Server server_;
};

Server::Server(Fd listener, std::string token, bool rank_0_hosts)
    : port_(net::local_endpoint(listener).port) {
  loop_.call([&] {
    service_ =
        std::make_unique<Service>(loop_, std::move(listener), std::move(token), rank_0_hosts);
  });
}

Server::~Server() {
  loop_.call([this] { service_->server().leave(); });
  // Each connection bounds its own goodbye.
  while (loop_.call([this] { return service_->server().has_clients(); })) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  loop_.call([this] { service_.reset(); });
}

void Server::linger(Seconds limit) {
  poll_until(Deadline(limit),
             [this] { return loop_.call([this] { return !service_->in_use(); }); });
}

}  // namespace rankwise::store
