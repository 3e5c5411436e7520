#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backends/interface/backend.h"

namespace rankwise::backends::hierarchical {

struct Factories {
  /// Every host makes one, so all must hold the same meetings.
  std::function<std::unique_ptr<Backend>(const Setup&)> intra_host;
  /// It holds no meeting. Given a bell, it rings that for mail, and connects only when used.
  std::function<std::unique_ptr<Backend>(const Setup&, EventCount*)> inter_host;
};

/// Collective, among ranks of several hosts. `hosts` has a number for each rank, equal for those
/// that share one.
std::unique_ptr<Backend> make_backend(const Setup& setup, std::span<const int> hosts,
                                      const Factories& factories);

}  // namespace rankwise::backends::hierarchical
