#pragma once

#include <memory>
#include <string>

#include "backends/interface/backend.h"
#include "transports/interface/transport.h"

namespace rankwise::backends::network {

struct Options {
  std::string name;
  std::shared_ptr<transports::Transport> transport;
  /// A backend that is part of another gets that one's event count, which must outlive it. It then
  /// connects only when it is first used.
  EventCount* event_count = nullptr;
};

/// All the group's ranks must call it.
std::unique_ptr<Backend> make_backend(const Setup& setup, Options options);

}  // namespace rankwise::backends::network
