#include "group/shrink.h"

#include <fmt/format.h>

#include "group/group_impl.h"
#include "group/reconfigure.h"

namespace rankwise::group {
namespace {

std::shared_ptr<GroupImpl> form_survivors(GroupImpl& old, Seconds timeout) {
  const Identity& group = old.identity();
  coordinator::MembershipResult& last = old.shrink_progress.last;
  if (last.view.epoch == 0) last.view.members = RankRuns::of(group.global_ranks);
  const auto check = [&] { require_open(old, "shrink"); };
  Reconfiguration change(old.job, group.id, group.global_rank(), last, check);
  change.descend_from(
      {backends::GpuJoin::Shrink, old.gpu->take_origin(), group.global_ranks, true});
  change.begin(timeout, coordinator::MembershipRequest::Ignore, check);
  for (;;) {
    const auto id = fmt::format("{}/shrunk{}", Reconfiguration::stem_of(group.id), last.view.epoch);
    if (auto successor = change.try_to_form(id, old.context.stalls.timeout())) return successor;
    if (change.set_up_error()) change.set_up_error()->raise();
  }
}

}  // namespace

std::shared_ptr<GroupImpl> shrink(GroupImpl& group, std::optional<Seconds> timeout) {
  using State = GroupImpl::State;
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  const Seconds limit = timeout ? checked_timeout(*timeout) : group.context.stalls.timeout();
  const std::unique_lock shrinking(group.shrink_progress.mutex, std::try_to_lock);
  if (!shrinking) throw Error("another thread is in shrink() on this group");
  require_open(group, "shrink");
  if (group.state() >= State::ShrinkFailed) {
    throw AbortedError(
        fmt::format("an earlier shrink() or grow() of group \"{}\" failed here, so the other ranks "
                    "do not wait for this one",
                    group.identity().id),
        {group.identity().global_rank()});
  }
  const auto give_up = [&] {
    group.advance(group.state() == State::Open ? State::ShrinkInterrupted : State::ShrinkFailed);
  };
  try {
    group.replace();
    auto successor = form_survivors(group, limit);
    if (!group.is_root()) group.adopt(successor);
    return successor;
  } catch (const Error&) {
    give_up();
    require_open(group, "shrink");  // If another thread has closed it, that is the real cause.
    throw;
  } catch (...) {
    give_up();
    throw;
  }
}

}  // namespace rankwise::group
