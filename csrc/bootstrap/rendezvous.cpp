#include "bootstrap/rendezvous.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "base/environment.h"
#include "base/text.h"
#include "bootstrap/rendezvous_stores.h"
#include "bootstrap/store_host.h"
#include "diagnostics/discovery.h"
#include "coordinator/connect.h"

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

/// Ports that every rank of a job arrives at alone. They lie below those that the kernel hands out.
std::vector<int> ports_of(const std::string& job) {
  constexpr int kFirst = 20000;
  constexpr int kSpan = 9000;
  std::vector<int> ports(8);
  for (std::size_t i = 0; i < ports.size(); ++i) {
    ports[i] = kFirst + fingerprint(encode(i, job)) % kSpan;
  }
  return ports;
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
        card_{std::string(version()),        settings.rank,
              settings.world_size,           settings.backend,
              host_key(settings.host_id),    env::job_id(),
              launch_id(settings.world_size)},
        job_(settings.launch ? settings.launch->job : ""),
        deadline_(settings.timeout) {}

  Seat run() {
    try {
      meet();
    } catch (const Error&) {
      seat_.leave(kFailureLinger);
      throw;
    }
    return std::move(seat_);
  }

 private:
  /// What rank 0 leaves on a board: where the job's own store is.
  struct Invitation {
    net::Endpoint endpoint;
    std::string secret;

    void write(Writer& out) const { out.put(endpoint.host, endpoint.port, secret); }
    static Invitation read(Reader& in) {
      return {{in.get<std::string>(), in.get<int>()}, in.get<std::string>()};
    }
  };

  bool join(const net::Endpoint& endpoint, const std::string& token) {
    seat_.signpost = put_up_signpost(endpoint, token);
    seat_.membership = store::Membership::join(endpoint, token, card_, deadline_, why_);
    return seat_.membership != nullptr;
  }

  void meet() {
    switch (settings_.meeting) {
      case Settings::AtMaster:
      case Settings::ThroughAgent:
        return meet_at_master();
      case Settings::ThroughStore:
        return meet_through(*store_board(settings_.store), settings_.master_addr);
      case Settings::OnThisHost:
        return meet_through(*host_board(job_), "127.0.0.1");
      case Settings::AtJobPort:
        return meet_at_job_port();
    }
  }

  void meet_at_master() {
    seat_.master = {settings_.master_addr.value_or("127.0.0.1"), settings_.master_port.value_or(0)};
    const auto hosted = store::launcher_store(seat_.master);
    // That store is for one job, whose launchers have compared their ids.
    if (hosted) card_.job = card_.launch = "";
    const auto attempt = [&] {
      if (hosted) return join(*hosted, settings_.token);
      // A script that has set a MASTER_PORT of its own finds no agent there.
      if (settings_.meeting == Settings::ThroughAgent) {
        if (const auto board = agent_board(seat_.master, deadline_)) {
          meet_through(*board, settings_.one_host ? std::optional("127.0.0.1") : std::nullopt);
          return true;
        }
      }
      return join(settings_.rank == 0 ? claim_port() : seat_.master, settings_.token);
    };
    if (poll_until(deadline_, attempt)) return;
    const std::string problem = store::unreachable(hosted.value_or(seat_.master), deadline_, why_);
    if (hosted) throw RendezvousError(problem + ". `rankwise run` hosts it, on node 0.");
    throw RendezvousError(
        problem +
            ". Rank 0 hosts it: check that rank 0 was started, and MASTER_ADDR and MASTER_PORT.",
        {0});
  }

  /// Rank 0 hosts the store, unless a launcher already does. Returns where to reach it.
  net::Endpoint claim_port() {
    Hosted hosted;
    if (!poll_until(Deadline(kPortPatience), [&] {
          hosted = host_store(seat_.master, settings_.token, card_);
          return hosted.server || answers(seat_.master, settings_.token, why_);
        })) {
      throw RendezvousError(
          fmt::format("MASTER_PORT={} is in use on {}, and not by this job's store ({}). Choose "
                      "another port, or let `rankwise run` pick one.",
                      seat_.master.port, seat_.master.host, why_),
          {0});
    }
    seat_.server = hosted.server;
    if (!hosted.server) return seat_.master;
    seat_.master.port = hosted.own.port;
    return hosted.own;
  }

  /// Rank 0 takes the first of the job's ports that is free. The others know it by the token, which
  /// no other job has.
  void meet_at_job_port() {
    const std::string token = net::sign(settings_.token, job_);
    const std::string host = settings_.master_addr.value_or("");
    std::vector<int> ports = ports_of(job_);
    // The others would find the store of an earlier group, even if a better port is free by now.
    std::stable_partition(ports.begin(), ports.end(), hosts_store);
    const auto try_port = [&](int port) {
      seat_.master = {host, port};
      if (settings_.rank != 0) {
        return answers(seat_.master, token, why_) && join(seat_.master, token);
      }
      const Hosted hosted = host_store(seat_.master, token, card_);
      seat_.server = hosted.server;
      why_ = "they are in use";
      return hosted.server && join(hosted.own, token);
    };
    if (poll_until(deadline_, [&] { return std::ranges::any_of(ports, try_port); })) return;
    throw RendezvousError(
        fmt::format("rank 0 did not appear within {:g} s on {}, at any of the ports {}: {}. "
                    "MASTER_ADDR and MASTER_PORT choose another place.",
                    deadline_.timeout().count(), host, fmt::join(ports, ", "), why_),
        {0});
  }

  void meet_through(Board& board, const std::optional<std::string>& host) {
    if (settings_.rank == 0) return invite(board, host ? *host : board.local_address());
    // The note may be left from a rank 0 that died, until the new one replaces it.
    const auto attempt = [&] {
      const std::string note = board.read(deadline_);
      if (note.empty()) return false;
      const auto invitation = decode<Invitation>(note);
      seat_.master = invitation.endpoint;
      return accept(invitation);
    };
    why_ = "it has not said where its store is";
    if (poll_until(deadline_, attempt)) return;
    throw RendezvousError(
        fmt::format("rank 0 did not appear within {:g} s: {}", deadline_.timeout().count(), why_),
        {0});
  }

  void invite(Board& board, const std::string& host) {
    Invitation invitation;
    invitation.endpoint.host = host;
    invitation.secret = net::make_secret();
    const std::string token = token_for(invitation);
    const Hosted hosted = host_store(invitation.endpoint, token, card_);
    seat_.server = hosted.server;
    invitation.endpoint.port = hosted.own.port;
    seat_.master = invitation.endpoint;

    const std::string mine = encode(invitation);
    std::string seen;
    const auto put_up = [&] {
      seen = board.replace(seen, mine);
      // If another rank 0 is alive, its store refuses us and names both.
      if (seen != mine && !seen.empty()) accept(decode<Invitation>(seen));
      return seen == mine;
    };
    const bool joined = poll_until(deadline_, put_up) && join(hosted.own, token);
    board.clear();
    if (!joined) throw RendezvousError(store::unreachable(hosted.own, deadline_, why_), {0});
  }

  bool accept(const Invitation& invitation) {
    const std::string token = token_for(invitation);
    return answers(invitation.endpoint, token, why_) && join(invitation.endpoint, token);
  }

  /// Anyone can read torchrun's store, so there the note alone must not let a stranger in.
  std::string token_for(const Invitation& invitation) const {
    if (settings_.meeting != Settings::ThroughAgent) return invitation.secret;
    return net::sign(settings_.token, invitation.secret);
  }

  const Settings& settings_;
  store::Card card_;
  std::string job_;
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
