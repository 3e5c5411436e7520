#include "bootstrap/lingering.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

namespace rankwise::bootstrap {
namespace {

constexpr Seconds kMoment{0.5};

struct Lingering {
  std::shared_ptr<store::Server> server;
  Seconds limit;
};

struct Groups {
  ForkGuard fork_guard;
  int open = 0;
  std::vector<Lingering> lingering;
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
  if (server) groups.lingering.push_back({std::move(server), limit});
  if (--groups.open == 0) {
    const std::vector<Lingering> stores = groups.lingering;
    lock.unlock();
    const Deadline deadline(kMoment);
    for (const Lingering& each : stores) each.server->linger(deadline.left());
    lock.lock();
  }
  std::erase_if(groups.lingering, [](const Lingering& each) { return !each.server->in_use(); });
}

void finish_lingering() {
  std::unique_lock lock(groups_mutex);
  const std::vector<Lingering> stores = std::exchange(groups_of_process().lingering, {});
  lock.unlock();
  const auto start = Clock::now();
  for (const Lingering& each : stores) {
    each.server->linger(std::max(Seconds{}, each.limit - Seconds(Clock::now() - start)));
  }
}

}  // namespace rankwise::bootstrap
