#include "net/address.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <array>
#include <map>
#include <memory>

#include "base/failure.h"

namespace rankwise::net {
namespace {

/// Returns nothing unless it is an IP address that is not link-local.
std::string text_of(const sockaddr* address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const auto write = [&](int family, const void* bytes) {
    return inet_ntop(family, bytes, text.data(), text.size());
  };
  if (address != nullptr && address->sa_family == AF_INET) {
    return write(AF_INET, &reinterpret_cast<const sockaddr_in*>(address)->sin_addr);
  }
  if (address == nullptr || address->sa_family != AF_INET6) return {};
  const in6_addr* six = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  if (IN6_IS_ADDR_LINKLOCAL(six)) return {};
  return IN6_IS_ADDR_V4MAPPED(six) ? write(AF_INET, six->s6_addr + 12) : write(AF_INET6, six);
}

bool is_ipv6(std::string_view address) { return address.find(':') != std::string_view::npos; }

/// Returns one address for each interface, in the family of `like` if it has one.
std::map<std::string, std::string> usable_interfaces(std::string_view like) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::map<std::string, std::string> usable;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const std::string address = text_of(each->ifa_addr);
    if (address.empty() || (each->ifa_flags & IFF_UP) == 0) continue;
    std::string& best = usable[each->ifa_name];
    if (best.empty() || (is_ipv6(best) != is_ipv6(like) && is_ipv6(address) == is_ipv6(like))) {
      best = address;
    }
  }
  return usable;
}

}  // namespace

std::string bound_address(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return text_of(reinterpret_cast<sockaddr*>(&address));
}

std::string peer_address(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getpeername(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return text_of(reinterpret_cast<sockaddr*>(&address));
}

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

std::string describe_interfaces() {
  std::vector<std::string> texts;
  for (const auto& [name, address] : usable_interfaces("")) {
    texts.push_back(fmt::format("{} ({})", name, address));
  }
  return fmt::format("{}", fmt::join(texts, ", "));
}

std::string interface_address(const std::vector<std::string>& names, std::string_view like) {
  const auto usable = usable_interfaces(like);
  for (const std::string& name : names) {
    if (usable.contains(name)) return usable.at(name);
  }
  throw Error(fmt::format(
      "GLOO_SOCKET_IFNAME=\"{}\" names no interface that is up with an address; there are {}",
      fmt::join(names, ","), describe_interfaces()));
}

}  // namespace rankwise::net
