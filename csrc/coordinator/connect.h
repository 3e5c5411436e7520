#pragma once

// What the store's clients have in common: a TCPStore, a joining rank and inspect().

#include <fmt/format.h>

#include <string>

#include "base/environment.h"
#include "base/text.h"
#include "coordinator/protocol.h"
#include "net/client.h"

namespace rankwise::coordinator {

inline net::Client::Options client_options(net::Key key) {
  return {std::move(key), {Process::self(), env::heartbeat_timeout()}, kMaxFrameBytes};
}

/// Where the store really is, if the endpoint names the one that `rankwise run` hosts for this job.
inline std::optional<net::Endpoint> launcher_store(const net::Endpoint& named) {
  const auto store = env::launcher_store();
  if (!store || named.port != store->master_port) return std::nullopt;
  const net::Endpoint real{store->host, store->port};
  if (fold(named.host) == fold(real.host) || (named.is_loopback() && real.is_loopback())) {
    return real;
  }
  return std::nullopt;
}

inline std::string unreachable(const net::Endpoint& store, const Deadline& deadline,
                               std::string_view why) {
  return fmt::format("could not reach the store at {} within {:g} s: {}", store.describe(),
                     deadline.timeout().count(), why);
}

/// As Client::call, but the end of the connection is a PeerLostError that names the store.
inline std::string ask(net::Client& client, const net::Endpoint& store, std::string request,
                       const Deadline& deadline) {
  try {
    return client.call(std::move(request), deadline);
  } catch (const net::Client::Disconnected& gone) {
    throw PeerLostError(fmt::format("the store at {} is gone: {}. Its keys were lost with it.",
                                    store.describe(), gone.what()));
  }
}

}  // namespace rankwise::coordinator
