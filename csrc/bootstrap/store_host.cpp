#include "bootstrap/store_host.h"

#include <map>
#include <mutex>

namespace rankwise::bootstrap {
namespace {

struct Entry {
  ForkGuard fork_guard;
  std::weak_ptr<store::Server> server;
  net::Endpoint own;
};

std::mutex mutex;

/// Returns the stores by port. The caller holds the mutex.
std::map<int, Entry>& living_stores() {
  static auto& stores = *new std::map<int, Entry>();  // Groups may outlive the statics.
  std::erase_if(stores, [](const auto& entry) {
    return entry.second.fork_guard.forked() || entry.second.server.expired();
  });
  return stores;
}

}  // namespace

HostedStore host_store(const net::Endpoint& endpoint, const net::Key& key,
                       const coordinator::JoinRequest& request,
                       const std::function<std::shared_ptr<net::Loop>()>& loop) {
  const std::lock_guard lock(mutex);
  auto& stores = living_stores();
  if (const auto found = stores.find(endpoint.port); found != stores.end()) {
    return {found->second.server.lock(), found->second.own};
  }
  Fd listener = net::listen_on(endpoint);
  if (!listener) return {};
  const net::Endpoint own = net::own_endpoint(listener);
  auto server = make_fork_safe<store::Server>(std::move(listener), key, true, request, loop());
  stores[own.port] = {{}, server, own};
  return {server, own};
}

bool hosts_store(int port) {
  const std::lock_guard lock(mutex);
  return living_stores().contains(port);
}

}  // namespace rankwise::bootstrap
