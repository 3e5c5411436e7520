// How the ranks that are left of a group make a new one.
//
// They muster at the store, which says who is left. Each listens for notices about a group of
// those, and they muster again. They connect that group, and muster a third time. Whenever somebody
// has gone they start over, so all return the same group, and none waits for a rank that has given
// up.

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "group/group_impl.h"

namespace rankwise::group {

std::shared_ptr<GroupImpl> GroupImpl::shrink(std::optional<Seconds> timeout) {
  fork_guard_.require_same_process("group");
  require_not_reentrant();
  const Seconds patience = timeout ? checked_timeout(*timeout) : health_.timeout();
  const std::unique_lock shrinking(shrinking_, std::try_to_lock);
  if (!shrinking) throw Error("another thread is in shrink() on this group");
  const auto coordinator = job().coordinator();
  require_open();
  if (excused_) {
    throw AbortedError(
        fmt::format("an earlier shrink() of group \"{}\" failed here, so the other ranks do not "
                    "wait for this one",
                    identity().id),
        health_.to_global({identity().rank}));
  }
  try {
    retire();
    return regroup(*coordinator, patience);
  } catch (const Error&) {
    excuse();
    require_open();  // Another thread's close() is the cause of whatever the store said.
    throw;
  } catch (...) {
    excuse();
    throw;
  }
}

void GroupImpl::require_open() const {
  if (!closed_) return;
  throw AbortedError(fmt::format("group \"{}\" was closed, so it cannot shrink", identity().id),
                     health_.to_global({identity().rank}));
}

void GroupImpl::retire() {
  sequencer_->drain();
  gpu_->drain(true);
  progress_->flush();
  const std::lock_guard closing(closing_);
  replaced_ = true;
  told_ = true;
  health_.retire();
  if (const std::exception_ptr interrupt = release()) std::rethrow_exception(interrupt);
}

bool GroupImpl::muster(store::CoordinatorClient& coordinator, Seconds patience,
                  const std::optional<Failure>& trouble) {
  const Identity& old = identity();
  const store::MembershipResult verdict =
      coordinator.muster({old.id, rounds_ + 1, store::RankRuns::of(survivors_), patience, trouble},
                        [this] { require_open(); });
  ++rounds_;
  std::set<int> absent(verdict.gone.begin(), verdict.gone.end());
  absent.insert(verdict.late.begin(), verdict.late.end());
  std::erase_if(survivors_, [&](int rank) { return absent.contains(rank); });
  if (!verdict.late.empty() && survivors_.front() == old.global_rank()) {
    log::write(log::Warning,
               fmt::format("group \"{}\" goes on without {}, for not calling shrink() in time",
                           old.id, format_ranks(verdict.late)));
  }
  if (absent.empty() && verdict.trouble) verdict.trouble->raise();
  return absent.empty();
}

bool GroupImpl::establish(GroupImpl& successor, store::CoordinatorClient& coordinator) {
  std::optional<Failure> trouble;
  if (!muster(coordinator, health_.timeout(), trouble)) return false;
  try {
    successor.connect();
  } catch (const Error&) {
    trouble = successor.health_.fail(Failure::current());
  }
  return muster(coordinator, health_.timeout(), trouble);
}

std::shared_ptr<GroupImpl> GroupImpl::regroup(store::CoordinatorClient& coordinator, Seconds patience) {
  const Identity& old = identity();
  const int me = old.global_rank();
  if (rounds_ == 0) survivors_ = old.global_ranks;
  muster(coordinator, patience, std::nullopt);
  std::shared_ptr<GroupImpl> successor;
  for (bool stands = false; !stands; successor->replaced_ = !stands) {
    const auto rank = static_cast<int>(std::ranges::find(survivors_, me) - survivors_.begin());
    successor = create(family_, {fmt::format("{}/shrunk{}", old.id, rounds_), rank, survivors_});
    try {
      stands = establish(*successor, coordinator);
    } catch (...) {
      // The store may have counted this rank in, just before it gave up.
      const std::string who = store::describe_rank(me, Process::self());
      successor->health_.fail({Failure::PeerLost, who + " did not finish shrink()", {me}});
      throw;
    }
  }
  if (first_) {
    successor->first_ = true;
  } else {
    adopt(successor);
  }
  return successor;
}

}  // namespace rankwise::group
