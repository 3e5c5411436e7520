#include "base/deadline.h"

#include <fmt/core.h>

#include <atomic>
#include <stdexcept>

namespace rankwise {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local int reentry_depth = 0;

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  auto* check = interrupt_check.load();
  if (check != nullptr && !Reentry::active()) {
    const Reentry reentry;
    check();
  }
}

Seconds checked_timeout(Seconds timeout) {
  if (timeout.count() >= 0) return timeout;
  throw std::invalid_argument(
      fmt::format("timeout is {}; it must be 0 seconds or more", timeout.count()));
}

Reentry::Reentry() {
  ++reentry_depth;
  ++anywhere_;
}

Reentry::~Reentry() {
  --reentry_depth;
  --anywhere_;
}

bool Reentry::here() { return reentry_depth > 0; }

}  // namespace rankwise
