#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backends/interface/backend.h"

namespace rankwise::backends::hierarchical {

struct Makers {
  /// Every host makes one, so all must hold the same meetings.
  std::function<std::unique_ptr<Backend>(const Setup&)> inside;
  /// It holds no meeting. Given a bell, it rings that for mail, and connects only when used.
  std::function<std::unique_ptr<Backend>(const Setup&, Bell*)> between;
};

/// Collective, among ranks of several hosts. `hosts` has a number for each rank, equal for those
/// that share one.
std::unique_ptr<Backend> make_backend(const Setup& setup, std::span<const int> hosts,
                                      const Makers& makers);

}  // namespace rankwise::backends::hierarchical
