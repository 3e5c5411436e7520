#include "transports/ucx/devices.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <uct/api/uct.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <span>
#include <system_error>

#include "transports/ucx/log_capture.h"

namespace rankwise::transports::ucx {
namespace {

void add_resources(uct_component_h component, const char* domain, std::vector<Resource>& found) {
  uct_md_config_t* config = nullptr;
  LogCapture::check(uct_md_config_read(component, nullptr, nullptr, &config));
  uct_md_h opened = nullptr;
  const ucs_status_t status = uct_md_open(component, domain, config, &opened);
  uct_config_release(config);
  if (status != UCS_OK) return;
  uct_tl_resource_desc_t* first = nullptr;
  unsigned count = 0;
  if (uct_md_query_tl_resources(opened, &first, &count) == UCS_OK) {
    for (const uct_tl_resource_desc_t& each : std::span(first, count)) {
      found.push_back({each.tl_name, each.dev_name, each.dev_type == UCT_DEVICE_TYPE_NET});
    }
    uct_release_tl_resource_list(first);
  }
  uct_md_close(opened);
}

struct Interface {
  std::string name;
  std::string address;
};

/// An entry for each address in the family of `like`, except those that hold on one link only.
std::vector<Interface> find_interfaces(const std::string& like) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw std::system_error(errno, std::generic_category());
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  const int family = like.find(':') == like.npos ? AF_INET : AF_INET6;
  std::vector<Interface> found;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(each->ifa_addr, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
    if (std::ranges::count(text, '%') == 0) found.push_back({each->ifa_name, text.data()});
  }
  return found;
}

}  // namespace

std::vector<Resource> find_resources() {
  uct_component_h* first = nullptr;
  unsigned count = 0;
  LogCapture::check(uct_query_components(&first, &count));
  const std::unique_ptr<uct_component_h, decltype(&uct_release_component_list)> owner(
      first, uct_release_component_list);
  std::vector<Resource> found;
  for (uct_component_h component : std::span(first, count)) {
    uct_component_attr_t about{};
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
    LogCapture::check(uct_component_query(component, &about));
    std::vector<uct_md_resource_desc_t> domains(about.md_resource_count);
    if (domains.empty()) continue;
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    about.md_resources = domains.data();
    LogCapture::check(uct_component_query(component, &about));
    for (const uct_md_resource_desc_t& domain : domains) {
      add_resources(component, domain.md_name, found);
    }
  }
  return found;
}

Access choose_access(const std::string& address) {
  if (address == "::1") return choose_access("127.0.0.1");  // UCX passes over IPv6's loopback.
  const std::vector<Interface> interfaces = find_interfaces(address);
  const auto own = std::ranges::find(interfaces, address, &Interface::address);
  // All of 127.0.0.0/8 is local, though the interface shows one address.
  const Interface given = own != interfaces.end() ? *own : Interface{"lo", "127.0.0.1"};

  const char* typed = std::getenv("UCX_NET_DEVICES");
  if (typed == nullptr || *typed == '\0') {
    std::string devices = given.name;
    if (given.name == "lo") return {given.address, devices};
    const std::vector<Resource> resources = find_resources();
    if (std::ranges::count(resources, given.name, &Resource::device) == 0) {
      throw std::runtime_error("UCX does not find the interface " + given.name +
                               ". It must be up, and listed in /sys/class/net");
    }
    for (const Resource& each : resources) {
      if (each.networked && each.transport != "tcp") devices += "," + each.device;
    }
    return {given.address, devices};
  }

  const std::string chosen = typed;
  const auto is_chosen = [&](const Interface& interface) {
    const bool listed = ("," + chosen + ",").find("," + interface.name + ",") != chosen.npos;
    return chosen == "all" || listed;
  };
  if (is_chosen(given)) return {given.address, chosen};
  const auto other = std::ranges::find_if(interfaces, is_chosen);
  if (other != interfaces.end()) return {other->address, chosen};
  return {given.address, chosen + "," + given.name};
}

}  // namespace rankwise::transports::ucx
