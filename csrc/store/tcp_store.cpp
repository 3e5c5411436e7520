#include <fmt/format.h>

#include <mutex>

#include "base/environment.h"
#include "coordinator/beacon_search.h"
#include "coordinator/connect.h"
#include "net/address.h"
#include "net/client.h"
#include "rankwise/store.h"
#include "store/key_request.h"
#include "store/server.h"

namespace rankwise {
namespace {

/// Whether a job that met at that store is still running on its host, or on this one.
bool job_has_outlived(const std::shared_ptr<net::Loop>& loop, const net::Endpoint& store,
                      const net::Key& key) {
  std::string why;
  try {
    const std::vector hosts{store.host, net::address_towards(store.host, why)};
    return coordinator::find_coordinator(
               loop, hosts, coordinator::BeaconAddress::of(key.secret, "", store.port), "", why)
        .has_value();
  } catch (const RendezvousError&) {
    return false;
  }
}

}  // namespace

struct TCPStore::State {
  ForkGuard fork_guard;
  net::Endpoint endpoint;
  std::mutex closing;
  std::unique_ptr<store::Server> server;
  std::unique_ptr<net::Client> client;
  net::Key key;

  std::string call(coordinator::Topic topic, const store::KeyRequest& request,
                   Seconds timeout) const {
    fork_guard.require_same_process("TCPStore");
    request.validate();
    return coordinator::ask(*client, endpoint, encode(topic, request), Deadline(timeout));
  }
};

TCPStore::TCPStore(const std::string& host, int port, const TCPStoreOptions& options)
    : Store(options.timeout), state_(make_fork_safe<State>()) {
  net::Endpoint& endpoint = state_->endpoint = net::Endpoint::checked(host, port);
  const net::Key& key = state_->key = {net::find_secret(options.token)};
  net::Endpoint target = endpoint;
  if (const auto hosted = coordinator::launcher_store(endpoint)) {
    target = *hosted;
  } else if (options.is_server) {
    Fd listener = net::listen_on(endpoint);
    if (!listener) {
      throw RendezvousError(
          fmt::format("cannot listen on {}: the port is in use", endpoint.describe()));
    }
    target = net::own_endpoint(listener);
    endpoint.port = target.port;
    state_->server = std::make_unique<store::Server>(std::move(listener), key, false);
  } else if (port == 0) {
    throw std::invalid_argument("a client cannot use port 0; give it the server's port");
  }
  const auto loop = std::make_shared<net::Loop>();
  std::string why;
  const Deadline deadline(timeout());
  if (!poll_until(deadline, [&] {
        state_->client =
            net::Client::connect(loop, target, coordinator::client_options(key), deadline, why);
        return state_->client != nullptr;
      })) {
    const bool outlived = job_has_outlived(loop, endpoint, key);
    throw RendezvousError(coordinator::unreachable(endpoint, deadline, why) +
                          (outlived ? ". The job that met there goes on, but the store's keys were "
                                      "lost with its process."
                                    : ""));
  }
}

TCPStore::~TCPStore() {
  try {
    close(store::kLinger);
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt only cuts the lingering short.
  }
}

const std::string& TCPStore::host() const { return state_->endpoint.host; }
int TCPStore::port() const { return state_->endpoint.port; }

std::optional<std::string> TCPStore::secret() const { return state_->key.secret; }

std::string TCPStore::refusals() const {
  state_->fork_guard.require_same_process("TCPStore");
  const std::lock_guard lock(state_->closing);
  return state_->server ? state_->server->refusals() : "";
}

std::string TCPStore::local_address() const {
  // A name that leads to loopback here may lead other hosts to this one.
  const std::string& own = state_->client->local_address();
  return net::is_loopback(own) ? host() : own;
}

void TCPStore::close(Seconds linger) {
  if (state_->fork_guard.forked()) return;
  checked_timeout(linger);
  state_->client->close();
  std::unique_lock lock(state_->closing);
  const auto server = std::move(state_->server);
  lock.unlock();
  if (server) server->linger(linger);
}

void TCPStore::post(const std::string& log, std::string_view entry) {
  state_->call(coordinator::Topic::Post, {store::KeyRequest::Set, {log}, {entry}}, timeout());
}

void TCPStore::post_on_disconnect(const std::string& log, std::string_view entry) {
  state_->call(coordinator::Topic::PostOnDisconnect, {store::KeyRequest::Set, {log}, {entry}},
               timeout());
}

void TCPStore::report_exit(int world_size, const std::vector<int>& ranks, const std::string& what) {
  state_->fork_guard.require_same_process("TCPStore");
  coordinator::ask(
      *state_->client, state_->endpoint,
      encode(coordinator::Topic::ReportExit, coordinator::ExitReport{world_size, ranks, what}),
      Deadline(timeout()));
}

Store::Strings TCPStore::execute(store::KeyRequest request, Seconds timeout) {
  return decode<Strings>(state_->call(coordinator::Topic::Keys, request, timeout));
}

}  // namespace rankwise
