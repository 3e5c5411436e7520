#include "coordinator/beacon.h"

#include <fmt/format.h>

#include "base/environment.h"
#include "base/log.h"
#include "base/text.h"

namespace rankwise::coordinator {

BeaconAddress BeaconAddress::of(std::string_view secret, std::string_view name, int master_port) {
  constexpr int kPorts = 4;
  // By default they lie above those that the kernel hands out.
  const auto range = env::port_range().value_or(env::PortRange{61000, 65535});
  const int span = range.last - range.first + 1;
  const std::string label = encode("beacon", name, master_port);
  BeaconAddress address{net::Key::derive(secret, label), {}};
  for (int i = 0; i < std::min(kPorts, span); ++i) {
    const int port = range.first + static_cast<int>((fingerprint(label) % span + i) % span);
    if (port != master_port) address.ports.push_back(port);
  }
  return address;
}

std::unique_ptr<Beacon> Beacon::open(net::Loop& loop, const std::string& host,
                                     const BeaconAddress& address, Location location) {
  std::string why = "its ports are in use";
  try {
    for (const int port : address.ports) {
      Fd listener = net::listen_on({host, port});
      if (!listener) continue;
      return std::unique_ptr<Beacon>(
          new Beacon(loop, std::move(listener), address.key, std::move(location)));
    }
  } catch (const Error& error) {
    why = error.what();
  }
  log::write(log::Info, fmt::format("newcomers cannot find the job through this host: {}", why));
  return nullptr;
}

Beacon::Beacon(net::Loop& loop, Fd listener, const net::Key& key, Location location)
    : location_(std::move(location)),
      server_(loop, std::move(listener), key, net::kMaxHandshakeBytes, *this) {}

void Beacon::request(net::Peer& peer, std::uint32_t id, std::string_view payload) {
  if (decode<Topic>(payload) != Topic::Locate) throw Error("a beacon does not know this request");
  peer.reply(id, encode(location_));
}

}  // namespace rankwise::coordinator
