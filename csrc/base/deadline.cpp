#include "base/deadline.h"

#include <fmt/format.h>

#include <atomic>
#include <stdexcept>

namespace rankwise {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local int scope_depth = 0;

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  auto* check = interrupt_check.load();
  if (check != nullptr && !NoInterruptScope::active()) {
    const NoInterruptScope no_interrupts;
    check();
  }
}

Seconds checked_timeout(Seconds timeout) {
  if (timeout.count() >= 0) return timeout;
  throw std::invalid_argument(
      fmt::format("timeout is {}; it must be 0 seconds or more", timeout.count()));
}

NoInterruptScope::NoInterruptScope() {
  ++scope_depth;
  ++anywhere_;
}

NoInterruptScope::~NoInterruptScope() {
  --scope_depth;
  --anywhere_;
}

bool NoInterruptScope::here() { return scope_depth > 0; }

}  // namespace rankwise
