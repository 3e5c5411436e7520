#include "backends/network/connector.h"

#include <fmt/format.h>

#include <cstring>
#include <deque>
#include <thread>

#include "base/limits.h"

namespace rankwise::backends::network {
namespace {

/// A firewall that drops packets gives no answer at all.
constexpr Seconds kConnectTime{20};

}  // namespace

void await_explanation(const std::function<void()>& check, Seconds limit) {
  for (const Deadline deadline(limit); !deadline.passed(); check())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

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
    has_news_ = true;
    arrived_.notify_all();
    lock.unlock();
    if (on_request) on_request(peer);
  });
}

std::optional<std::string> Connector::take_address(int peer) {
  const std::lock_guard lock(mutex_);
  auto found = addresses_.extract(peer);
  return found ? std::optional(std::move(found.mapped())) : std::nullopt;
}

Connector::Attempt::Attempt(Connector& connector, int peer) : connector_(connector), peer_(peer) {
  try {
    // If the transport ran short later, while accepting, the peer would see only a reset.
    require_descriptors(4, "open a connection");
    connection_ = connector.transport_->open();
    connector.oob_.write(peer, connector.topic_, connection_->address());
  } catch (const std::exception& error) {
    const bool is_short = std::strstr(error.what(), strerror(EMFILE)) != nullptr;
    give_up(is_short ? explain_errno(EMFILE) : error.what());
  }
}

void Connector::Attempt::give_up(const std::string& details) {
  has_failed_ = true;
  connector_.monitor_.connection_failed(peer_, Failure::Rendezvous, "cannot connect with", details);
}

std::unique_ptr<Connection> Connector::Attempt::poll() {
  if (has_failed_) return nullptr;
  if (!request_) {
    auto address = connector_.take_address(peer_);
    if (!address) return nullptr;
    peer_address_ = std::move(*address);
    request_ = connection_->connect(peer_address_);
    deadline_ = Deadline(connector_.timeout_);
  }
  const Request::State state = request_->poll();
  if (state == Request::Done) {
    request_.reset();
    ++connector_.made_;
    return std::move(connection_);
  }
  if (state == Request::Broken && !std::exchange(is_broken_, true))
    deadline_ = Deadline(std::min(kGracePeriod, connector_.timeout_));
  // Many handshakes at once take time, so the limit counts from the last one that succeeded.
  if (!is_broken_ && std::exchange(made_, connector_.made_) != connector_.made_)
    deadline_ = Deadline(connector_.timeout_);
  if (!deadline_.passed()) return nullptr;
  give_up(fmt::format(
      "{}. This rank is at {}, and that one at {}. Check routes and firewalls, or choose the "
      "interface with GLOO_SOCKET_IFNAME.",
      is_broken_ ? connection_->error_text()
                 : fmt::format("no connection within {:g} s", connector_.timeout_.count()),
      connection_->describe(connection_->address()), connection_->describe(peer_address_)));
  return nullptr;
}

std::vector<std::unique_ptr<Connection>> Connector::connect(std::span<const int> peers,
                                                            const Idle& idle) {
  std::vector<std::unique_ptr<Connection>> connections(peers.size());
  std::deque<Attempt> attempts;
  for (const int peer : peers) attempts.emplace_back(*this, peer);
  for (Backoff backoff;;) {
    for (std::size_t i = 0; i < peers.size(); ++i) {
      if (!connections[i]) connections[i] = attempts[i].poll();
    }
    const auto missing = std::find(connections.begin(), connections.end(), nullptr);
    if (missing == connections.end()) return connections;
    idle(peers[missing - connections.begin()]);
    transport_->prepare_to_sleep();
    std::unique_lock lock(mutex_);
    arrived_.wait_for(lock, backoff.next(), [this] { return has_news_; });
    if (std::exchange(has_news_, false)) backoff = {};
  }
}

}  // namespace rankwise::backends::network
