#include "net/socket.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <memory>
#include <random>
#include <system_error>

#include "base/environment.h"
#include "base/failure.h"
#include "base/text.h"
#include "net/address.h"
#include "rankwise/error.h"

namespace rankwise::net {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

/// One address that drops packets must not use up the time of the others.
constexpr Seconds kConnectAttempt{5};

Addresses resolve(const std::string& host, int port, int flags, std::string& why) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  errno = 0;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  // Whatever the status says then, trying again until the timeout would hide the cause.
  if (status != 0 && (errno == EMFILE || errno == ENOMEM)) throw_errno("look up " + host);
  if (status != 0) why = gai_strerror(status);
  return {found, freeaddrinfo};
}

void set_option(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

Fd open_socket(int family) {
  Fd socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket && errno != EAFNOSUPPORT) throw_errno("open a socket");
  return socket;
}

/// Returns 0 or an errno.
int try_bind(const addrinfo& address, Fd& socket) {
  socket = open_socket(address.ai_family);
  if (!socket) return EAFNOSUPPORT;
  if (address.ai_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // On a fixed port this lets a job follow another at once. On port 0 it would let the kernel give
  // two sockets the same port, so there it is set afterwards, for the connections to inherit.
  const bool fixed = reinterpret_cast<const sockaddr_in*>(address.ai_addr)->sin_port != 0;
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, fixed ? 1 : 0);
  if (bind(socket.get(), address.ai_addr, address.ai_addrlen) != 0) return errno;
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  return 0;
}

int try_bind_everywhere(int port, Fd& socket) {
  std::string why;
  const int error = try_bind(*resolve("::", port, AI_NUMERICHOST, why), socket);
  if (error != EAFNOSUPPORT) return error;
  return try_bind(*resolve("0.0.0.0", port, AI_NUMERICHOST, why), socket);
}

/// Returns 0 or an errno.
int begin_connect(const addrinfo& address, Fd& socket) {
  socket = open_socket(address.ai_family);
  if (!socket) return EAFNOSUPPORT;
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);  // Our port must not keep a server from binding.
  const bool begun = connect(socket.get(), address.ai_addr, address.ai_addrlen) == 0;
  return begun || errno == EINPROGRESS ? 0 : errno;
}

int pending_error(const Fd& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

/// Returns 0 or an errno.
int try_connect(const addrinfo& address, const Deadline& deadline, Fd& socket) {
  if (const int error = begin_connect(address, socket); error != 0) return error;
  const Deadline attempt(std::min<Seconds>(deadline.left(), kConnectAttempt));
  pollfd watched{socket.get(), POLLOUT, 0};
  while (poll(&watched, 1, static_cast<int>(kWaitSlice.count())) <= 0) {
    if (attempt.passed()) return ETIMEDOUT;
    check_interrupt();
  }
  if (const int error = pending_error(socket); error != 0) return error;

  // With nobody listening, the kernel may pick the very port that we dial, and connect us to it.
  sockaddr_storage mine{};
  socklen_t size = sizeof mine;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&mine), &size);
  const bool to_self = size == address.ai_addrlen && std::memcmp(&mine, address.ai_addr, size) == 0;
  return to_self ? ECONNREFUSED : 0;
}

/// "localhost" is always 127.0.0.1, so that both ends agree whatever /etc/hosts says.
std::string literal_host(const Endpoint& endpoint) {
  return fold(endpoint.host) == "localhost" ? "127.0.0.1" : endpoint.host;
}

Addresses resolve_peer(const Endpoint& endpoint, std::string& why) {
  Addresses addresses = resolve(literal_host(endpoint), endpoint.port, 0, why);
  // A host need not know its own name. A store that goes by a name listens on loopback too.
  if (addresses || fold(endpoint.host) != fold(Process::self().host)) return addresses;
  return resolve("127.0.0.1", endpoint.port, AI_NUMERICHOST, why);
}

Fd listen_in_range(const std::string& host, env::PortRange range) {
  const int count = range.last - range.first + 1;
  const auto master_port = env::setting("MASTER_PORT");
  // Two processes that try one port at the same moment can both fail, so it goes round twice.
  const auto start = static_cast<int>(std::random_device()() % count);
  for (int i = 0; i < 2 * count; ++i) {
    const int port = range.first + (start + i) % count;
    if (master_port == std::to_string(port)) continue;
    if (Fd socket = listen_on({host, port})) return socket;
  }
  throw RendezvousError(
      fmt::format("cannot listen on {}: all ports of RANKWISE_PORT_RANGE={}-{} are in use. Each "
                  "rank needs two, each store and RPC worker one, and each host one more.",
                  host, range.first, range.last));
}

}  // namespace

Endpoint Endpoint::checked(std::string_view host, int port) {
  host = trim(host);
  // Some tools, such as `docker run --env-file`, keep the quotes around a value.
  if (host.find_first_of("\"'`") != std::string_view::npos) {
    throw std::invalid_argument(
        fmt::format("{} is not a host name or an IP address: remove the quotes", host));
  }
  const auto fits = [](unsigned char c) {
    return (c < 0x80 && std::isalnum(c) != 0) ||
           std::string_view(".-_:%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  // One colon is "host:port"; an IPv6 address has at least two.
  if (host.empty() || std::ranges::count(host, ':') == 1 || !std::ranges::all_of(host, fits)) {
    throw std::invalid_argument(
        fmt::format("\"{}\" is not a host name or an IP address (give the port apart)", host));
  }
  if (port < 0 || port > 65535) {
    throw std::invalid_argument(fmt::format("port {} is not from 0 to 65535", port));
  }
  return {std::string(host), port};
}

bool Endpoint::is_loopback() const { return net::is_loopback(literal_host(*this)); }

bool Endpoint::is_address() const {
  std::string why;
  return resolve(literal_host(*this), port, AI_NUMERICHOST, why) != nullptr;
}

std::string Endpoint::describe() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Fd listen_on(const Endpoint& endpoint) {
  if (const auto range = env::port_range(); range && endpoint.port == 0)
    return listen_in_range(endpoint.host, *range);
  std::string why;
  Fd socket;
  const auto literal = resolve(literal_host(endpoint), endpoint.port, AI_NUMERICHOST, why);
  int error = literal ? try_bind(*literal, socket) : try_bind_everywhere(endpoint.port, socket);
  if (error == 0 && listen(socket.get(), 1 << 16) != 0) error = errno;
  if (error == 0) return socket;
  if (error == EADDRINUSE) return {};
  throw RendezvousError(fmt::format("cannot listen on {}: {}", endpoint.describe(),
                                    error == EADDRNOTAVAIL
                                        ? "that is not an address of this host"
                                        : std::generic_category().message(error)));
}

Fd connect_to(const Endpoint& endpoint, const Deadline& deadline, std::string& why) {
  const Addresses addresses = resolve_peer(endpoint, why);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Fd socket;
    const int error = try_connect(*address, deadline, socket);
    if (error == 0) return socket;
    why = std::generic_category().message(error);
  }
  return {};
}

Fd start_connecting(const Endpoint& endpoint) {
  Fd socket;
  if (const int error = begin_connecting(endpoint, socket); error != 0)
    throw Error(std::generic_category().message(error));
  return socket;
}

int begin_connecting(const Endpoint& endpoint, Fd& socket) {
  std::string why;
  const Addresses address = resolve(endpoint.host, endpoint.port, AI_NUMERICHOST, why);
  return address ? begin_connect(*address, socket) : EADDRNOTAVAIL;
}

std::optional<int> connect_result(const Fd& socket) {
  pollfd watched{socket.get(), POLLOUT, 0};
  if (poll(&watched, 1, 0) <= 0) return std::nullopt;
  return pending_error(socket);
}

std::vector<std::string> addresses_of(const std::string& host, std::string& why) {
  std::vector<std::string> found;
  const Addresses addresses = resolve_peer({host, 1}, why);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(address->ai_addr, address->ai_addrlen, text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
    found.emplace_back(text.data());
  }
  return found;
}

std::string receive(const Fd& socket, std::size_t bytes, const Deadline& deadline) {
  std::string text(bytes, '\0');
  std::size_t filled = 0;
  pollfd watched{socket.get(), POLLIN, 0};
  while (filled < bytes) {
    if (poll(&watched, 1, static_cast<int>(kWaitSlice.count())) > 0) {
      const ssize_t got = ::recv(socket.get(), &text[filled], bytes - filled, 0);
      if (got <= 0) break;
      filled += got;
    } else {
      if (deadline.passed()) break;
      check_interrupt();
    }
  }
  text.resize(filled);
  return text;
}

std::string address_towards(const std::string& host, std::string& why) {
  const Addresses addresses = resolve_peer({host, 1}, why);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    const Fd socket(::socket(address->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (socket && connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0) {
      return local_endpoint(socket).host;
    }
    why = std::generic_category().message(errno);
  }
  return {};
}

Fd reserve_port() {
  Fd socket;
  errno = try_bind_everywhere(0, socket);
  if (errno != 0) throw_errno("find a free port");
  return socket;
}

Endpoint local_endpoint(const Fd& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(reinterpret_cast<sockaddr*>(&address), size, host.data(), host.size(), port.data(),
              port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), parse_number<int>(port.data()).value_or(0)};
}

Endpoint own_endpoint(const Fd& listener) {
  Endpoint endpoint = local_endpoint(listener);
  if (endpoint.host == "::" || endpoint.host == "0.0.0.0") endpoint.host = "127.0.0.1";
  return endpoint;
}

}  // namespace rankwise::net
