#include "backends/network/connector.h"

#include <fmt/core.h>

#include <cstring>
#include <future>
#include <thread>

#include "base/limits.h"
#include "base/process.h"

namespace rankwise::backends::network {
namespace {

/// A firewall that drops packets gives no answer at all.
constexpr Seconds kConnectTime{20};
constexpr std::chrono::milliseconds kPollInterval{5};

/// Connecting may block, so it gets a thread.
class Attempt {
 public:
  Attempt(Connection& connection, std::string peer)
      : connection_(connection), peer_(std::move(peer)) {
    thread_ =
        start_thread("rankwise-dial", [this] { promise_.set_value(connection_.connect(peer_)); });
  }
  ~Attempt() {
    if (!ended(std::chrono::milliseconds(0))) connection_.abort();
    thread_.join();
  }

  bool ended(std::chrono::milliseconds wait) const {
    return outcome_.wait_for(wait) == std::future_status::ready;
  }
  bool worked() const { return outcome_.get(); }

  std::string describe(std::string_view problem) const {
    return fmt::format(
        "{}. This rank is at {}, and that one at {}. Check routes and firewalls, or choose the "
        "interface with GLOO_SOCKET_IFNAME.",
        problem, connection_.describe(connection_.address()), connection_.describe(peer_));
  }

 private:
  Connection& connection_;
  std::string peer_;
  std::promise<bool> promise_;
  std::shared_future<bool> outcome_ = promise_.get_future().share();
  std::thread thread_;
};

}  // namespace

Connector::Connector(const Setup& setup, std::shared_ptr<Transport> transport, std::string topic)
    : monitor_(setup.monitor),
      oob_(setup.oob),
      timeout_(std::min(setup.timeout / 2, kConnectTime)),
      transport_(std::move(transport)),
      topic_(std::move(topic)) {}

void Connector::listen(std::function<void(int)> on_request) {
  oob_.listen(topic_, [this, on_request = std::move(on_request)](int peer, std::string address) {
    std::unique_lock lock(mutex_);
    addresses_[peer] = std::move(address);
    arrived_.notify_all();
    lock.unlock();
    if (on_request) on_request(peer);
  });
}

std::unique_ptr<Connection> Connector::open(int peer, const Idle& idle) {
  try {
    // A transport that runs short later, as it accepts, would only reset the peer's connection.
    require_descriptors(4, "open a connection");
    return transport_->open();
  } catch (const std::exception& error) {
    const bool oversubscribed = std::strstr(error.what(), strerror(EMFILE)) != nullptr;
    give_up(peer, oversubscribed ? explain_errno(EMFILE) : error.what(), idle);
  }
}

std::string Connector::await_address(int peer, const Idle& idle) {
  for (;; idle(peer)) {
    std::unique_lock lock(mutex_);
    if (arrived_.wait_for(lock, kWaitSlice, [&] { return addresses_.contains(peer); })) {
      return std::move(addresses_.extract(peer).mapped());
    }
  }
}

void Connector::give_up(int peer, const std::string& details, const Idle& idle) {
  monitor_.connection_failed(peer, Failure::Rendezvous, "cannot connect with", details);
  for (;;) idle(peer);
}

std::vector<std::unique_ptr<Connection>> Connector::connect(std::span<const int> peers,
                                                            const Idle& idle) {
  std::vector<std::unique_ptr<Connection>> connections;
  for (const int peer : peers) {
    connections.push_back(open(peer, idle));
    oob_.write(peer, topic_, connections.back()->address());
  }
  std::vector<std::unique_ptr<Attempt>> attempts;
  for (std::size_t i = 0; i < peers.size(); ++i) {
    attempts.push_back(std::make_unique<Attempt>(*connections[i], await_address(peers[i], idle)));
  }
  const Deadline deadline(timeout_);
  for (std::size_t i = 0; i < peers.size(); ++i) {
    const Attempt& attempt = *attempts[i];
    while (!attempt.ended(kPollInterval) && !deadline.passed()) idle(peers[i]);
    const bool ended = attempt.ended(kPollInterval);
    if (ended && attempt.worked()) continue;
    for (const Deadline grace(std::min(kGracePeriod, timeout_)); ended && !grace.passed();) {
      idle(peers[i]);
      std::this_thread::sleep_for(kPollInterval);
    }
    const std::string silence = fmt::format("no connection within {:g} s", timeout_.count());
    give_up(peers[i], attempt.describe(ended ? connections[i]->error_text() : silence), idle);
  }
  return connections;
}

}  // namespace rankwise::backends::network
