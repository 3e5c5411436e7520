#pragma once

#include <memory>

#include "store/server.h"

namespace rankwise::bootstrap {

/// Counts an independent group as open in this process. Its ranks may close several such groups in
/// any order, and may wait for each other afterwards. So the store of a closed group stays up in
/// the background for as long as it is in use.
class DeferredLinger {
 public:
  DeferredLinger();
  ~DeferredLinger();
  DeferredLinger(const DeferredLinger&) = delete;
  DeferredLinger& operator=(const DeferredLinger&) = delete;

  /// `server` is null unless this process hosts the group's store, and `limit` is how long it may
  /// hold up the process's exit. The last group to close waits a moment for all those stores, in
  /// case the process ends without notice.
  void close(std::shared_ptr<store::Server> server, Seconds limit);

 private:
  ForkGuard fork_guard_;
  bool closed_ = false;
};

/// For a process that is about to exit: waits for the users of the stores of its closed groups, and
/// ends those stores. An interrupt ends the wait.
void finish_lingering();

}  // namespace rankwise::bootstrap
