// The default group.

#include "rankwise/world.h"

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "base/environment.h"
#include "base/process.h"
#include "bootstrap/launcher_env.h"
#include "rankwise/detail/independent_group.h"
#include "rankwise/error.h"

namespace rankwise {
namespace {

class DefaultGroup {
 public:
  /// Never destroyed: other threads may still use it during exit.
  static DefaultGroup& get() {
    static auto* const world = new DefaultGroup();
    return *world;
  }

  /// A group that was closed by its own method no longer counts.
  std::optional<Group> group() {
    const std::lock_guard lock(mutex_);
    return group_ && !group_->closed() ? group_ : std::nullopt;
  }

  /// Handles to one group return the same string as their id, so this needs no lock.
  bool is(const Group& group) const { return id_ == &group.id() && !group.closed(); }

  /// A forked child may make its own in place of the parent's.
  bool taken() { return group() && !fork_guard_.forked(); }

  std::optional<Group> replace(std::optional<Group> group) {
    const std::lock_guard lock(mutex_);
    fork_guard_ = {};
    id_ = group ? &group->id() : nullptr;
    return std::exchange(group_, std::move(group));
  }

 private:
  std::mutex mutex_;
  std::optional<Group> group_;
  std::atomic<const std::string*> id_{nullptr};
  ForkGuard fork_guard_;
};

/// What a scheduler or an MPI launcher says, unless RANK or WORLD_SIZE says otherwise.
std::optional<bootstrap::LauncherInfo> launch() {
  const auto found = bootstrap::LauncherInfo::find();
  return found && found->fits(env::rank(), env::world_size()) ? found : std::nullopt;
}

/// As launch(), but it throws rather than let one of several processes believe that it is alone.
std::optional<bootstrap::LauncherInfo> checked_launch() {
  auto found = launch();
  if (!env::rank() && !env::world_size()) bootstrap::refuse_unknown_launcher(found);
  return found;
}

void close_at_exit() {
  try {
    if (const auto group = DefaultGroup::get().replace(std::nullopt)) group->close(false);
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt only cuts the lingering short.
  }
}

}  // namespace

Group init_process_group(const GroupOptions& options) {
  if (DefaultGroup::get().taken()) {
    throw Error("the default group exists already; call destroy_process_group() first");
  }
  Group group(options);
  DefaultGroup::get().replace(group);
  // Registered after the group is made, so that it runs before what the group uses is torn down.
  [[maybe_unused]] static const int registered = std::atexit(close_at_exit);
  return group;
}

void destroy_process_group() {
  if (const auto group = DefaultGroup::get().replace(std::nullopt)) group->close();
}

Group shrink(std::optional<Seconds> timeout) {
  Group group = default_group().shrink(timeout);
  DefaultGroup::get().replace(group);
  return group;
}

Group grow(std::optional<Seconds> timeout) {
  const Group before = default_group();
  Group group = before.grow(timeout);
  if (group != before) DefaultGroup::get().replace(group);
  return group;
}

void detail::set_default_group(const Group& group) { DefaultGroup::get().replace(group); }

bool detail::is_default_group(const Group& group) { return DefaultGroup::get().is(group); }

Group default_group() {
  if (auto group = DefaultGroup::get().group()) return std::move(*group);
  throw Error("there is no default group; call init_process_group() first");
}

bool is_initialized() { return DefaultGroup::get().group().has_value(); }

bool is_distributed() {
  const auto group = DefaultGroup::get().group();
  return group && group->size() > 1;
}

int get_rank() {
  if (const auto group = DefaultGroup::get().group()) return group->rank();
  const auto launched = checked_launch();
  return launched ? launched->rank : env::rank().value_or(0);
}

int get_world_size() {
  if (const auto group = DefaultGroup::get().group()) return group->size();
  const auto launched = checked_launch();
  return launched ? launched->size : env::world_size().value_or(1);
}

int get_local_rank() {
  const auto group = DefaultGroup::get().group();
  if (!group) return bootstrap::given_local_rank(env::rank(), env::world_size()).value_or(0);
  return bootstrap::given_local_rank(group->rank(), group->size()).value_or(group->local_rank());
}

std::optional<std::string> get_master_addr() {
  const auto group = DefaultGroup::get().group();
  if (!group) {
    const auto launched = env::master_addr() ? std::nullopt : launch();
    return launched ? launched->first_host : env::master_addr();
  }
  return group->master_addr().empty() ? std::nullopt : std::optional(group->master_addr());
}

std::optional<int> get_master_port() {
  const auto group = DefaultGroup::get().group();
  if (!group) return env::master_port();
  return group->master_port() == 0 ? std::nullopt : std::optional(group->master_port());
}

}  // namespace rankwise
