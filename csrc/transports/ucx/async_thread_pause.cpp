#include "transports/ucx/async_thread_pause.h"

#include <ucs/async/async_fwd.h>

#include <atomic>
#include <cstdint>

namespace rankwise::transports::ucx {
namespace {

enum State : std::uint8_t { Running, Asked, Paused };

std::mutex one_at_a_time;
std::atomic<State> state{Running};

void hold(int /*timer*/, ucs_event_set_types_t /*events*/, void* /*unused*/) {
  if (State asked = Asked; !state.compare_exchange_strong(asked, Paused)) return;
  state.notify_all();
  state.wait(Paused);
}

}  // namespace

// The thread runs its timers between two batches of events.
AsyncThreadPause::AsyncThreadPause() : turn_(one_at_a_time) {
  state = Asked;
  const auto mode = UCS_ASYNC_MODE_THREAD_MUTEX;
  if (ucs_async_add_timer(mode, 1, hold, nullptr, nullptr, &timer_) == UCS_OK) state.wait(Asked);
}

AsyncThreadPause::~AsyncThreadPause() {
  if (state.exchange(Running) != Paused) return;
  state.notify_all();
  ucs_async_remove_handler(timer_, /*sync=*/1);
}

}  // namespace rankwise::transports::ucx
