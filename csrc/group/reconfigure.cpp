#include "group/reconfigure.h"

#include <fmt/format.h>

#include "base/log.h"
#include "base/text.h"
#include "group/group_impl.h"

namespace rankwise::group {
namespace {

using State = GroupImpl::State;

void require_open(const GroupImpl& group) {
  if (!group.closed()) return;
  throw AbortedError(
      fmt::format("group \"{}\" was closed, so it cannot shrink", group.identity().id),
      {group.identity().global_rank()});
}

class Reconfiguration {
 public:
  Reconfiguration(GroupImpl& old, coordinator::CoordinatorClient& client)
      : old_(old),
        coordinator_(client),
        me_(old.identity().global_rank()),
        view_(old.shrink_progress.last_view) {
    if (view_.epoch == 0) view_.members = RankRuns::of(old.identity().global_ranks);
  }

  std::shared_ptr<GroupImpl> run(Seconds timeout) {
    next_view(timeout, std::nullopt);
    for (;;) {
      const std::string id = fmt::format("{}/shrunk{}", old_.identity().id, view_.epoch);
      auto successor = GroupImpl::create(old_.job, Identity::of(id, view_, me_));
      try {
        if (establish(*successor)) return successor;
      } catch (...) {
        // The coordinator may have counted this rank in, just before it gave up.
        GroupContext& context = successor->context;
        context.errors.fail(
            {Failure::PeerLost, context.client.own_name() + " did not finish shrink()", {me_}});
        throw;
      }
      successor->advance(State::Replaced);
    }
  }

 private:
  /// This and the next method return whether all the members are still there.
  bool establish(GroupImpl& successor) {
    const StallDetector& stalls = old_.context.stalls;
    std::optional<Failure> error;
    if (!next_view(stalls.timeout(), error)) return false;
    try {
      successor.connect();
    } catch (const Error&) {
      error = successor.context.errors.fail(Failure::current());
    }
    return next_view(stalls.timeout(), error);
  }

  bool next_view(Seconds timeout, const std::optional<Failure>& error) {
    const std::string& id = old_.identity().id;
    const coordinator::MembershipResult result = coordinator_.next_view(
        {id, view_.epoch, view_.members, timeout, error}, [this] { require_open(old_); });
    const bool unchanged = result.view.members.bounds == view_.members.bounds;
    view_ = result.view;
    if (!result.late.empty() && view_.members.bounds.front() == me_) {
      log::write(log::Warning,
                 fmt::format("group \"{}\" goes on without {}, for not calling shrink() in time",
                             id, format_ranks(result.late)));
    }
    if (unchanged && result.error) result.error->raise();
    return unchanged;
  }

  GroupImpl& old_;
  coordinator::CoordinatorClient& coordinator_;
  int me_;
  coordinator::View& view_;
};

}  // namespace

std::shared_ptr<GroupImpl> shrink(GroupImpl& group, std::optional<Seconds> timeout) {
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  const Seconds limit = timeout ? checked_timeout(*timeout) : group.context.stalls.timeout();
  const std::unique_lock shrinking(group.shrink_progress.mutex, std::try_to_lock);
  if (!shrinking) throw Error("another thread is in shrink() on this group");
  const auto coordinator = group.job->coordinator();
  require_open(group);
  if (group.state() >= State::ShrinkFailed) {
    throw AbortedError(
        fmt::format("an earlier shrink() of group \"{}\" failed here, so the other ranks do not "
                    "wait for this one",
                    group.identity().id),
        {group.identity().global_rank()});
  }
  const auto give_up = [&] {
    group.advance(group.state() == State::Open ? State::ShrinkInterrupted : State::ShrinkFailed);
  };
  try {
    group.replace();
    auto successor = Reconfiguration(group, *coordinator).run(limit);
    if (!group.is_root()) group.adopt(successor);
    return successor;
  } catch (const Error&) {
    give_up();
    require_open(group);  // If another thread has closed the group, that is the real cause.
    throw;
  } catch (...) {
    give_up();
    throw;
  }
}

}  // namespace rankwise::group
