#pragma once

// Opening TCP sockets. This happens on the caller's thread; the loop only gets open ones.

#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/process.h"

namespace rankwise::net {

struct Endpoint {
  std::string host;
  int port = 0;

  /// Drops spaces and IPv6 brackets. Throws std::invalid_argument for an empty host or a bad port.
  static Endpoint checked(std::string_view host, int port);

  /// Whether the host is a loopback address or "localhost".
  bool is_loopback() const;
  /// Whether the host is an IP address or "localhost", rather than a name.
  bool is_address() const;

  /// Returns "node:29500" or "[::1]:29500".
  std::string describe() const;

  RANKWISE_FIELDS(host, port)
};

/// Listens on that address alone if the host is an IP address or "localhost". Any other name means
/// every interface, since it may resolve differently elsewhere. Port 0 means any port of
/// RANKWISE_PORT_RANGE, or of the kernel's choice. Returns no descriptor if a given port is taken,
/// and throws RendezvousError for other failures.
Fd listen_on(const Endpoint& endpoint);

/// Tries each of the host's addresses once. On failure returns no descriptor, and sets `why`.
Fd connect_to(const Endpoint& endpoint, const Deadline& deadline, std::string& why);

/// Begins to connect to an IP address, without waiting. Throws Error if that fails at once.
Fd start_connecting(const Endpoint& endpoint);
/// The same, but it returns 0 or an errno.
int begin_connecting(const Endpoint& endpoint, Fd& socket);
/// Returns 0 or an errno once such an attempt has ended. It does not wait.
std::optional<int> connect_result(const Fd& socket);

/// Returns the host's IP addresses. If it has none, it sets `why`.
std::vector<std::string> addresses_of(const std::string& host, std::string& why);

/// Reads that many bytes, or fewer if the stream ends or the deadline passes.
std::string receive(const Fd& socket, std::size_t bytes, const Deadline& deadline);

/// This host's address on the route to that one. It sends nothing. On failure returns no address,
/// and sets `why`.
std::string address_towards(const std::string& host, std::string& why);

/// Binds a port that is free on every interface, without listening on it.
Fd reserve_port();

Endpoint local_endpoint(const Fd& socket);

/// Where this host reaches its own listener, even if the host's name does not resolve.
Endpoint own_endpoint(const Fd& listener);

}  // namespace rankwise::net
