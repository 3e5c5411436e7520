#pragma once

// Passes a descriptor to another process of the host. It goes to a datagram socket with an abstract
// name that a stranger cannot guess, and that is bound before anything is sent, so no stranger can
// receive it. A stranger could send to that socket, so the datagram carries a proof.

#include <string>
#include <string_view>

#include "base/process.h"

namespace rankwise::backends::shm {

class FdReceiver {
 public:
  FdReceiver(std::string_view name, std::string proof);

  /// Returns no descriptor if none has come within that time.
  Fd receive(std::chrono::milliseconds patience) const;

 private:
  Fd socket_;
  std::string proof_;
};

/// Returns false if it may work later. That includes a receiver that has died.
bool try_send_fd(const Fd& file, std::string_view name, std::string proof);

}  // namespace rankwise::backends::shm
