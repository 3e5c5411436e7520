#pragma once

#include <mutex>

namespace rankwise::backends::ucx {

/// While it exists, UCX's own thread, of which a process has one, holds no event and takes none.
/// Do not nest them.
///
/// That thread names a socket's events by its number. Closing a socket under it can hand them to
/// the next socket with that number, which then fails an assertion.
class Pause {
 public:
  Pause();
  ~Pause();
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;

 private:
  std::lock_guard<std::mutex> turn_;
  int timer_ = 0;
};

}  // namespace rankwise::backends::ucx
