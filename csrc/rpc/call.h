#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <variant>

#include "base/failure.h"
#include "base/process.h"
#include "rankwise/detail/node.h"

namespace rankwise::rpc {

/// Behind a detail::Call.
struct CallState {
  using Outcome = std::variant<detail::Reply, Failure>;

  /// The first outcome stands.
  void finish(Outcome result);

  ForkGuard fork_guard;
  std::mutex mutex;
  std::condition_variable finished;
  std::optional<Outcome> outcome;
  std::function<void()> callback;
};

}  // namespace rankwise::rpc
