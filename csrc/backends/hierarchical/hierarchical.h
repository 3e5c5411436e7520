#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backends/network/network.h"

namespace rankwise::backends::hierarchical {

struct Factories {
  /// Every host makes one, so all of them must use the same barriers.
  std::function<std::unique_ptr<Backend>(const Setup&)> intra_host;
  /// It uses no barrier. Given an event count, it notifies that of packets and connects lazily.
  std::function<std::unique_ptr<network::NetworkBackend>(const Setup&, EventCount*)> inter_host;
};

/// All ranks must call it. `hosts` has a number for each rank, equal for those that share a host.
std::unique_ptr<Backend> make_backend(const Setup& setup, std::span<const int> hosts,
                                      const Factories& factories);

}  // namespace rankwise::backends::hierarchical
