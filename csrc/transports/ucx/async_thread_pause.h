#pragma once

#include <mutex>

namespace rankwise::transports::ucx {

/// While it exists, the process's one asynchronous UCX thread holds no event and takes none. Do not
/// nest them.
///
/// That thread identifies a socket's events by the descriptor. Closing a socket meanwhile can hand
/// its events to the next socket with that descriptor, which then fails an assertion.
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
