#pragma once

#include <memory>

#include "store/server.h"

namespace rankwise::bootstrap {

/// Counts an independent group as open in this process. Its ranks may close several such groups in
/// different orders, so the store of a closed one stays up in the background. Only the last group
/// to close waits for the ranks that still use any of those stores.
class DeferredLinger {
 public:
  DeferredLinger();
  ~DeferredLinger();
  DeferredLinger(const DeferredLinger&) = delete;
  DeferredLinger& operator=(const DeferredLinger&) = delete;

  /// `server` is null unless this process hosts the group's store. An interrupt ends the wait.
  void close(std::shared_ptr<store::Server> server, Seconds limit);

 private:
  ForkGuard fork_guard_;
  bool closed_ = false;
};

}  // namespace rankwise::bootstrap
