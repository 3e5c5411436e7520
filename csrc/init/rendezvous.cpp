#include "init/rendezvous.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <fstream>
#include <map>
#include <mutex>

#include "base/environment.h"
#include "init/signpost.h"
#include "store/dial.h"

namespace rankwise::init {
namespace {

/// How long a port's previous user gets to let go of it, or to answer as a store.
constexpr Seconds kPortPatience{2};

/// How long rank 0 stays after a failed attempt, so that late ranks hear why it failed.
constexpr Seconds kFailureLinger{3};

/// Equal for processes that can pass memory to each other: those of one running kernel and one
/// network namespace, which is the scope of abstract sockets. Host names would mislead.
std::string host_key(const std::string& host_id) {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return encode(boot, network.st_ino, host_id);
}

/// The store that this process hosts on the endpoint. Null if something else has the port.
std::shared_ptr<store::Server> host_store(const net::Endpoint& endpoint, const std::string& token,
                                          net::Endpoint& reachable_at) {
  struct Hosted {
    Origin origin;
    std::weak_ptr<store::Server> server;
    net::Endpoint own;
  };
  static std::mutex mutex;
  static auto& hosted = *new std::map<int, Hosted>();  // Never destroyed: groups may end after it.

  const std::lock_guard lock(mutex);
  std::erase_if(hosted, [](const auto& entry) {
    return entry.second.origin.forked() || entry.second.server.expired();
  });
  if (const auto found = hosted.find(endpoint.port); found != hosted.end()) {
    reachable_at = found->second.own;
    return found->second.server.lock();
  }
  Fd listener = net::listen_on(endpoint);
  if (!listener) return nullptr;
  reachable_at = net::own_endpoint(listener);
  auto server = make_fork_safe<store::Server>(std::move(listener), token, true);
  hosted[server->port()] = {{}, server, reachable_at};
  return server;
}

/// Whether a store that accepts the token answers there.
bool answers(const net::Endpoint& endpoint, const std::string& token, std::string& why) {
  try {
    return net::Client::connect(std::make_shared<net::Loop>(), endpoint,
                                store::client_options(token), Deadline(kPortPatience),
                                why) != nullptr;
  } catch (const RendezvousError& error) {
    why = error.what();
    return false;
  }
}

class Rendezvous {
 public:
  explicit Rendezvous(const Settings& settings)
      : settings_(settings),
        card_{std::string(version()),     settings.rank,
              settings.world_size,        settings.backend,
              host_key(settings.host_id), settings.token.empty() ? env::job_id() : ""},
        deadline_(settings.timeout) {}

  Seat run() {
    try {
      settings_.store ? meet_through(*settings_.store) : meet_at_master();
    } catch (const Error&) {
      seat_.leave(kFailureLinger);
      throw;
    }
    return std::move(seat_);
  }

 private:
  /// What rank 0 leaves in a caller's store: where the job's own store is.
  struct Invitation {
    net::Endpoint endpoint;
    std::string token;

    void write(Writer& out) const { out.put(endpoint.host, endpoint.port, token); }
    static Invitation read(Reader& in) {
      return {{in.get<std::string>(), in.get<int>()}, in.get<std::string>()};
    }
  };

  static constexpr const char* kInvitationKey = "rankwise/invitation";

  bool join(const net::Endpoint& endpoint, const std::string& token) {
    seat_.signpost = put_up_signpost(endpoint, token);
    seat_.membership = store::Membership::join(endpoint, token, card_, deadline_, why_);
    return seat_.membership != nullptr;
  }

  void meet_at_master() {
    seat_.master = {settings_.master_addr.value_or("127.0.0.1"), *settings_.master_port};
    const auto attempt = [this] {
      return join(settings_.rank == 0 ? claim_port() : seat_.master, settings_.token);
    };
    if (!poll_until(deadline_, attempt)) {
      throw RendezvousError(store::unreachable(seat_.master, deadline_, why_) +
                                ". Rank 0 hosts it: check that rank 0 was started, and "
                                "MASTER_ADDR and MASTER_PORT.",
                            {0});
    }
  }

  /// Rank 0 hosts the store, unless a launcher already does. Returns where to reach it.
  net::Endpoint claim_port() {
    net::Endpoint target = seat_.master;
    if (!poll_until(Deadline(kPortPatience), [&] {
          seat_.server = host_store(seat_.master, settings_.token, target);
          return seat_.server || answers(seat_.master, settings_.token, why_);
        })) {
      throw RendezvousError(
          fmt::format("MASTER_PORT={} is in use on {}, and not by this job's store ({}). Choose "
                      "another port, or let `rankwise run` pick one.",
                      seat_.master.port, seat_.master.host, why_),
          {0});
    }
    seat_.master.port = target.port;
    return target;
  }

  void meet_through(Store& store) {
    if (settings_.rank == 0) return invite(store);
    // The key may be left from a rank 0 that died, until the new one replaces it.
    const auto attempt = [&] {
      const auto [endpoint, token] =
          decode<Invitation>(store.get(kInvitationKey, deadline_.left()));
      seat_.master = endpoint;
      return answers(endpoint, token, why_) && join(endpoint, token);
    };
    try {
      if (poll_until(deadline_, attempt)) return;
    } catch (const TimeoutError&) {
      why_ = "it wrote nothing to the store";
    }
    throw RendezvousError(
        fmt::format("rank 0 did not appear within {:g} s: {}", deadline_.timeout().count(), why_),
        {0});
  }

  void invite(Store& store) {
    const std::string own_address = store.local_address();
    const std::string host =
        settings_.master_addr.value_or(own_address.empty() ? "127.0.0.1" : own_address);
    const std::string token = net::make_secret();
    net::Endpoint own;
    seat_.server = host_store({host, 0}, token, own);
    seat_.master = {host, own.port};

    const std::string mine = encode(Invitation{seat_.master, token});
    for (std::string seen; (seen = store.compare_set(kInvitationKey, seen, mine)) != mine;) {
      if (seen.empty()) continue;
      // If that rank 0 is alive, its store refuses us and names both.
      const Invitation rival = decode<Invitation>(seen);
      if (answers(rival.endpoint, rival.token, why_)) join(rival.endpoint, rival.token);
    }
    const bool joined = join(own, token);
    store.delete_key(kInvitationKey);
    if (!joined) throw RendezvousError(store::unreachable(own, deadline_, why_), {0});
  }

  const Settings& settings_;
  store::Card card_;
  Deadline deadline_;
  Seat seat_;
  std::string why_;
};

}  // namespace

void Seat::leave(Seconds linger) {
  membership.reset();
  const auto hosted = std::move(server);
  if (hosted.use_count() == 1) hosted->linger(linger);
}

Seat rendezvous(const Settings& settings) {
  // One rank needs no store, unless it is asked to pick a port.
  if (settings.world_size == 1 && (settings.store || settings.master_port != 0)) {
    return {{settings.master_addr.value_or(""), settings.master_port.value_or(0)},
            nullptr,
            std::make_shared<store::Membership>()};
  }
  return Rendezvous(settings).run();
}

}  // namespace rankwise::init
