#pragma once

#include <memory>
#include <string>

#include "backends/interface/backend.h"
#include "transports/interface/transport.h"

namespace rankwise::backends::network {

struct Options {
  std::string name;
  std::shared_ptr<transports::Transport> transport;
  /// For a backend that is part of another: that one's mail bell, which must outlive this. It then
  /// connects nothing until it is used.
  EventCount* event_count = nullptr;
};

/// Collective, among any ranks that can reach each other.
std::unique_ptr<Backend> make_backend(const Setup& setup, Options options);

}  // namespace rankwise::backends::network
