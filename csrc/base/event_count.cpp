#include "base/event_count.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace rankwise {

void EventCount::wake_all() {
  ++epoch_;
  syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void EventCount::sleep(std::uint32_t seen, Clock::duration limit) {
  static_assert(kWaitSlice < std::chrono::seconds(1));
  const timespec timeout{0, std::chrono::nanoseconds(limit).count()};
  syscall(SYS_futex, &epoch_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

}  // namespace rankwise
