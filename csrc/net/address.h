#pragma once

// This host's IP addresses, as numeric text.

#include <string>
#include <string_view>
#include <vector>

namespace rankwise::net {

/// Returns the socket's own address. An IPv4 address is not mapped, even on a dual-stack socket.
std::string bound_address(int socket);
/// Returns the address of the socket's other end, likewise.
std::string peer_address(int socket);

bool is_loopback(std::string_view address);

/// The interfaces that are up, such as "eth0 (10.0.0.5), lo (127.0.0.1)".
std::string describe_interfaces();

/// An address of the first of the interfaces in GLOO_SOCKET_IFNAME that has one, in the family of
/// `like` if it can be. Throws Error, which lists the usable interfaces, if none has.
std::string interface_address(const std::vector<std::string>& names, std::string_view like);

}  // namespace rankwise::net
