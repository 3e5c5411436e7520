#include "bootstrap/lingering.h"

#include <mutex>
#include <utility>
#include <vector>

namespace rankwise::bootstrap {
namespace {

struct Groups {
  ForkGuard fork_guard;
  int open = 0;
  std::vector<std::shared_ptr<store::Server>> lingering;
};

std::mutex groups_mutex;

/// The caller holds the mutex. A forked child starts with no groups.
Groups& groups_of_process() {
  static auto* groups = new Groups();  // Groups may outlive the statics.
  if (groups->fork_guard.forked()) groups = new Groups();
  return *groups;
}

}  // namespace

DeferredLinger::DeferredLinger() {
  const std::lock_guard lock(groups_mutex);
  ++groups_of_process().open;
}

DeferredLinger::~DeferredLinger() {
  if (closed_ || fork_guard_.forked()) return;
  const std::lock_guard lock(groups_mutex);
  --groups_of_process().open;
}

void DeferredLinger::close(std::shared_ptr<store::Server> server, Seconds limit) {
  if (std::exchange(closed_, true) || fork_guard_.forked()) return;
  std::unique_lock lock(groups_mutex);
  Groups& groups = groups_of_process();
  if (server) groups.lingering.push_back(std::move(server));
  if (--groups.open > 0) {
    std::erase_if(groups.lingering, [](const auto& each) { return !each->in_use(); });
    return;
  }
  const auto servers = std::exchange(groups.lingering, {});
  lock.unlock();
  const Deadline deadline(limit);
  for (const auto& each : servers) each->linger(deadline.left());
}

}  // namespace rankwise::bootstrap
