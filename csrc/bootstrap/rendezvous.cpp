#include "bootstrap/rendezvous.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/environment.h"
#include "base/limits.h"
#include "base/text.h"
#include "bootstrap/join_request.h"
#include "bootstrap/rendezvous_stores.h"
#include "bootstrap/store_host.h"
#include "coordinator/connect.h"
#include "diagnostics/discovery.h"
#include "net/address.h"

namespace rankwise::bootstrap {
namespace {

/// How long a port's previous user gets to let go of it, or to answer as a store.
constexpr Seconds kPortTimeout{2};

/// How long rank 0 stays after a failed attempt, so that late ranks learn why it failed.
constexpr Seconds kFailureLinger{3};

constexpr Seconds kTimeBetweenChecks{2};

/// All versions use this key, so that different ones get as far as comparing their versions.
constexpr const char* kAddressKey = "rankwise/invitation";

/// Every rank of a job computes the same ports. They lie below those that the kernel hands out.
std::vector<int> ports_of(const std::string& job) {
  constexpr int kFirst = 20000;
  constexpr int kSpan = 9000;
  std::vector<int> ports(8);
  for (std::size_t i = 0; i < ports.size(); ++i) {
    ports[i] = kFirst + fingerprint(encode(i, job)) % kSpan;
  }
  return ports;
}

/// Whether a store that accepts the key answers there. If the key names its job, a store of that
/// job with another secret is an error.
bool answers(const net::Endpoint& endpoint, const net::Key& key, std::string& why) {
  try {
    return net::Client::connect(std::make_shared<net::Loop>(), endpoint,
                                coordinator::client_options(key), Deadline(kPortTimeout),
                                why) != nullptr;
  } catch (const net::WrongSecret& error) {
    if (!key.scope.empty()) throw;
    why = error.what();
  } catch (const RendezvousError& error) {
    why = error.what();
  }
  return false;
}

class Rendezvous {
 public:
  explicit Rendezvous(const Settings& settings)
      : settings_(settings),
        join_request_(join_request_of(settings)),
        job_(settings.launch ? settings.launch->job : ""),
        deadline_(settings.timeout) {}

  /// With `alone`, this rank hosts a job of its own on any port, and meets nobody.
  JobConnection run(bool alone) {
    if (settings_.independent) connection_.deferred_linger = std::make_unique<DeferredLinger>();
    try {
      alone ? host_alone() : meet();
    } catch (const Error&) {
      connection_.leave(kFailureLinger);
      throw;
    }
    return std::move(connection_);
  }

 private:
  /// What rank 0 leaves in a RendezvousStore, to say where the job's own store is.
  struct StoreAddress {
    net::Endpoint endpoint;
    std::string nonce;  ///< It names the job, whose key is derived from it.

    RANKWISE_FIELDS(endpoint, nonce)
  };

  bool join(const net::Endpoint& endpoint, const std::string& key_name = {}) {
    const net::Key key = net::Key::derive(secret_, key_name);
    std::optional<coordinator::BeaconAddress> beacon;
    const int given = settings_.master_port.value_or(0);
    if (given != 0 || !settings_.independent) {
      beacon = coordinator::BeaconAddress::of(secret_, settings_.name,
                                              given != 0 ? given : connection_.master.port);
    }
    const auto standby = connection_.prepare(endpoint, key, key_name, std::move(beacon));
    connection_.coordinator = coordinator::CoordinatorClient::join(
        loop_(), endpoint, key, join_request_, deadline_, why_,
        settings_.has_standby ? &standby : nullptr, settings_.check);
    return connection_.coordinator != nullptr;
  }

  /// MASTER_PORT is left alone, since the program may have given it to torch.distributed.
  void host_alone() {
    secret_ = net::find_secret(settings_.token);
    connection_.master = {settings_.master_addr.value_or(""), 0};
    if (connection_.master.is_address()) {
      connection_.master.host = net::address_towards(connection_.master.host, why_);
    }
    const std::string nonce = net::make_secret();
    const HostedStore hosted =
        host_store(connection_.master, net::Key::derive(secret_, nonce), join_request_, loop_);
    connection_.server = hosted.server;
    if (join(hosted.own, nonce)) return;
    throw RendezvousError(coordinator::unreachable(hosted.own, deadline_, why_));
  }

  void meet() {
    switch (settings_.init_method) {
      case Settings::AtMaster:
      case Settings::ThroughTorchrun:
        return meet_at_master();
      case Settings::ThroughStore:
        return meet_through(*settings_.store, settings_.master_addr);
      case Settings::OnThisHost:
        return meet_through(*unix_socket_store(job_), "127.0.0.1");
      case Settings::AtJobPort:
        return meet_at_job_port();
    }
  }

  void meet_at_master() {
    connection_.master = {settings_.master_addr.value_or("127.0.0.1"),
                          settings_.master_port.value_or(0)};
    const auto hosted = coordinator::launcher_store(connection_.master);
    // That store is for one job, whose launchers have compared their ids.
    if (hosted) join_request_.job = join_request_.launch = "";
    const net::Key key{secret_ = net::find_secret(settings_.token)};
    const auto attempt = [&] {
      if (hosted) return join(*hosted);
      // A script that has set a MASTER_PORT of its own finds no agent there.
      if (settings_.init_method == Settings::ThroughTorchrun) {
        if (const auto rendezvous_store = torchrun_store(connection_.master, deadline_)) {
          meet_through(*rendezvous_store,
                       settings_.one_host ? std::optional("127.0.0.1") : std::nullopt);
          return true;
        }
      }
      return join(settings_.rank == 0 ? claim_port(key) : connection_.master);
    };
    if (poll_until(deadline_, attempt)) return;
    const std::string problem =
        coordinator::unreachable(hosted.value_or(connection_.master), deadline_, why_);
    if (hosted) throw RendezvousError(problem + ". `rankwise run` hosts it, on node 0.");
    throw RendezvousError(
        problem +
            ". Rank 0 hosts it: check that rank 0 was started, and MASTER_ADDR and MASTER_PORT.",
        {0});
  }

  /// Rank 0 hosts the store, unless a launcher already does. Returns where to reach it.
  net::Endpoint claim_port(const net::Key& key) {
    HostedStore hosted;
    if (!poll_until(Deadline(kPortTimeout), [&] {
          hosted = host_store(connection_.master, key, join_request_, loop_);
          return hosted.server || answers(connection_.master, key, why_);
        })) {
      throw RendezvousError(
          fmt::format("MASTER_PORT={} is in use on {}, and not by this job's store ({}). Choose "
                      "another port, or let `rankwise run` pick one.",
                      connection_.master.port, connection_.master.host, why_),
          {0});
    }
    connection_.server = hosted.server;
    if (!hosted.server) return connection_.master;
    connection_.master.port = hosted.own.port;
    return hosted.own;
  }

  /// Rank 0 takes the first of the job's ports that is free. The others know it by the key's
  /// scope, which no other job has.
  void meet_at_job_port() {
    const auto key = net::Key::derive(secret_ = net::find_secret(settings_.token), job_);
    const std::string host = settings_.master_addr.value_or("");
    std::vector<int> ports = ports_of(job_);
    // The others would find the store of an earlier group, even if a better port is free by now.
    std::stable_partition(ports.begin(), ports.end(), hosts_store);
    const auto try_port = [&](int port) {
      connection_.master = {host, port};
      if (settings_.rank != 0) {
        return answers(connection_.master, key, why_) && join(connection_.master, job_);
      }
      const HostedStore hosted = host_store(connection_.master, key, join_request_, loop_);
      connection_.server = hosted.server;
      why_ = "they are in use";
      return hosted.server && join(hosted.own, job_);
    };
    if (poll_until(deadline_, [&] { return std::ranges::any_of(ports, try_port); })) return;
    throw RendezvousError(
        fmt::format("rank 0 did not appear within {:g} s on {}, at any of the ports {}: {}. "
                    "MASTER_ADDR and MASTER_PORT choose another place.",
                    deadline_.timeout().count(), host, fmt::join(ports, ", "), why_),
        {0});
  }

  void meet_through(RendezvousStore& rendezvous_store, const std::optional<std::string>& host) {
    const auto proved = rendezvous_store.secret();
    secret_ = proved ? *proved : net::find_secret(settings_.token);
    const int first = settings_.global_rank(0);
    if (settings_.rank == 0) {
      std::string own = host ? *host : rendezvous_store.local_address();
      // For torch's groups, as on Gloo, that variable alone says where a rank can be reached.
      if (const auto names = env::socket_interfaces();
          settings_.independent && !host && !names.empty()) {
        own = net::interface_address(names, own);
      }
      return publish_address(rendezvous_store, own.empty() ? "127.0.0.1" : own);
    }
    // The address may be that of a rank 0 that died, until the new one replaces it.
    const auto attempt = [&] {
      std::string value;
      Seconds wait = deadline_.left();
      if (settings_.check) {
        settings_.check();
        wait = std::min(wait, kTimeBetweenChecks);
      }
      try {
        value = rendezvous_store.get(kAddressKey, wait);
      } catch (const TimeoutError&) {
        return false;
      }
      if (value.empty()) return false;
      const auto address = decode<StoreAddress>(value);
      connection_.master = address.endpoint;
      return join_at(address);
    };
    why_ = "it has not said where its store is";
    if (poll_until(deadline_, attempt)) return;
    throw RendezvousError(fmt::format("rank {} did not appear within {:g} s: {}", first,
                                      deadline_.timeout().count(), why_),
                          {first});
  }

  void publish_address(RendezvousStore& rendezvous_store, const std::string& host) {
    // Short of these, the store could not accept the other ranks, which would wait in vain.
    if (settings_.independent)
      require_descriptors(settings_.world_size + 8, "host a group's store");
    StoreAddress address;
    address.endpoint.host = host;
    address.nonce = net::make_secret();
    const auto key = net::Key::derive(secret_, address.nonce);
    const HostedStore hosted = host_store(address.endpoint, key, join_request_, loop_);
    connection_.server = hosted.server;
    address.endpoint.port = hosted.own.port;
    connection_.master = address.endpoint;

    const std::string mine = encode(address);
    std::string seen;
    const auto publish = [&] {
      seen = rendezvous_store.compare_set(kAddressKey, seen, mine);
      // If another rank 0 is alive, its store refuses us and names both.
      if (seen != mine && !seen.empty()) join_at(decode<StoreAddress>(seen));
      return seen == mine;
    };
    const bool joined = poll_until(deadline_, publish) && join(hosted.own, address.nonce);
    rendezvous_store.delete_key(kAddressKey);
    if (!joined)
      throw RendezvousError(coordinator::unreachable(hosted.own, deadline_, why_),
                            {join_request_.rank});
  }

  bool join_at(const StoreAddress& address) {
    const auto key = net::Key::derive(secret_, address.nonce);
    return answers(address.endpoint, key, why_) && join(address.endpoint, address.nonce);
  }

  const Settings& settings_;
  const std::function<std::shared_ptr<net::Loop>()> loop_ = [this] { return loop_for(settings_); };
  coordinator::JoinRequest join_request_;
  std::string job_;
  Deadline deadline_;
  JobConnection connection_;
  std::string why_;
  std::string secret_;
};

}  // namespace

coordinator::StandbyOptions JobConnection::prepare(
    const net::Endpoint& store, const net::Key& key, std::string key_name,
    std::optional<coordinator::BeaconAddress> beacon) {
  discovery_fd = std::make_shared<Fd>(diagnostics::make_discovery_fd(store, key.secret));
  const auto follows = [held = std::weak_ptr(discovery_fd), key](const net::Endpoint& endpoint) {
    if (const auto fd = held.lock()) *fd = diagnostics::make_discovery_fd(endpoint, key.secret);
  };
  return {!master.is_address(), std::move(beacon), std::move(key_name), follows};
}

void JobConnection::leave(Seconds linger) {
  coordinator.reset();
  if (deferred_linger) return deferred_linger->close(std::move(server), linger);
  const auto hosted = std::move(server);
  if (hosted.use_count() == 1) hosted->linger(linger);
}

JobConnection rendezvous(const Settings& settings) {
  // One rank needs no store, unless it is asked to pick a port.
  if (settings.world_size == 1 && (settings.store || settings.master_port != 0)) {
    return {{settings.master_addr.value_or(""), settings.master_port.value_or(0)},
            nullptr,
            std::make_shared<coordinator::CoordinatorClient>(settings.global_rank(0))};
  }
  return Rendezvous(settings).run(false);
}

JobConnection host_job_alone(const Settings& settings) { return Rendezvous(settings).run(true); }

}  // namespace rankwise::bootstrap
