#pragma once

#include <mutex>

namespace rankwise::transports::ucx {

/// While it exists, UCX's own thread, of which a process has one, holds no event and takes none.
/// Do not nest them.
///
/// That thread names a socket's events by its number. Closing a socket under it can hand them to
/// the next socket with that number, which then fails an assertion.
class AsyncThreadPause {
 public:
  AsyncThreadPause();
  ~AsyncThreadPause();
  AsyncThreadPause(const AsyncThreadPause&) = delete;
  AsyncThreadPause& operator=(const AsyncThreadPause&) = delete;

 private:
  std::lock_guard<std::mutex> turn_;
  int timer_ = 0;
};

}  // namespace rankwise::transports::ucx
