#pragma once

#include <string>
#include <vector>

namespace rankwise::transports::ucx {

/// A device, as one of UCX's transports offers it.
struct Resource {
  std::string transport;
  std::string device;
  bool networked = false;
};

/// All that UCX finds on this host, whatever the settings.
std::vector<Resource> find_resources();

/// Where a rank takes connections, and the devices that UCX may use.
struct Access {
  std::string address;
  std::string devices;  ///< As UCX_NET_DEVICES.
};

/// Left alone, UCX would listen on every interface. It gets the one with this address, and the RDMA
/// devices. If UCX_NET_DEVICES is set, it gets those, and the address moves to one of them. Only if
/// none has an address is that interface added, since UCX connects through no other.
Access choose_access(const std::string& address);

}  // namespace rankwise::transports::ucx
