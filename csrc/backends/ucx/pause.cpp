#include "backends/ucx/pause.h"

#include <ucs/async/async_fwd.h>

namespace rankwise::backends::ucx {

// The thread runs its timers between two batches of events.
Pause::Pause() {
  const auto hold = [](int /*timer*/, ucs_event_set_types_t /*events*/, void* self) {
    std::atomic<State>& state = static_cast<Pause*>(self)->state_;
    if (State asked = Asked; !state.compare_exchange_strong(asked, Paused)) return;
    state.notify_all();
    state.wait(Paused);
  };
  if (ucs_async_add_timer(UCS_ASYNC_MODE_THREAD_MUTEX, 1, hold, this, nullptr, &timer_) == UCS_OK) {
    state_.wait(Asked);
  }
}

Pause::~Pause() {
  if (state_.exchange(Over) != Paused) return;
  state_.notify_all();
  ucs_async_remove_handler(timer_, /*sync=*/1);
}

}  // namespace rankwise::backends::ucx
