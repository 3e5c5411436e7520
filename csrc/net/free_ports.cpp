#include <fmt/format.h>

#include "net/socket.h"
#include "rankwise/error.h"
#include "rankwise/world.h"

namespace rankwise {

std::vector<int> get_free_ports(int count) {
  constexpr int kMaxPorts = 512;
  if (count < 0 || count > kMaxPorts) {
    throw std::invalid_argument(
        fmt::format("asked for {} ports; the number must be from 0 to {}", count, kMaxPorts));
  }
  std::vector<Fd> held;  // All stay bound until the end, so that the ports differ.
  std::vector<int> ports;
  for (int i = 0; i < count; ++i) {
    held.push_back(net::reserve_port());
    ports.push_back(net::local_endpoint(held.back()).port);
  }
  return ports;
}

}  // namespace rankwise
