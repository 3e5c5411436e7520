// How the ranks that are left of a group make a new one.
//
// They muster at the store, which says who is left. They set up a group of those, and muster again.
// If nobody has gone since, the group stands; otherwise they start over. So all return the same.

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "group/core.h"

namespace rankwise::group {

std::shared_ptr<Core> Core::shrink(std::optional<Seconds> timeout) {
  origin_.require_same_process("group");
  require_free_thread();
  const Seconds patience = timeout ? checked_timeout(*timeout) : health_.timeout();
  const std::unique_lock shrinking(shrinking_, std::try_to_lock);
  if (!shrinking) throw Error("another thread is in shrink() on this group");
  const auto membership = job().membership();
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
    return regroup(*membership, patience);
  } catch (const Error&) {
    excuse();
    require_open();  // Another thread's close() is the cause of whatever the store said.
    throw;
  } catch (...) {
    excuse();
    throw;
  }
}

void Core::require_open() const {
  if (!closed_) return;
  throw AbortedError(fmt::format("group \"{}\" was closed, so it cannot shrink", identity().id),
                     health_.to_global({identity().rank}));
}

void Core::retire() {
  sequencer_->drain();
  gpu_->drain(true);
  const std::lock_guard closing(closing_);
  replaced_ = true;
  told_ = true;
  health_.retire();
  if (const std::exception_ptr interrupt = release()) std::rethrow_exception(interrupt);
}

std::shared_ptr<Core> Core::regroup(store::Membership& membership, Seconds patience) {
  const Identity& old = identity();
  if (rounds_ == 0) survivors_ = old.global_ranks;
  std::shared_ptr<Core> successor;
  std::optional<Failure> trouble;
  for (bool first = true;; first = false) {
    const store::Verdict verdict =
        membership.muster({old.id, rounds_ + 1, store::RankRuns::of(survivors_),
                           first ? patience : health_.timeout(), trouble},
                          [this] { require_open(); });
    ++rounds_;
    if (!first && verdict.gone.empty() && verdict.late.empty()) {
      if (verdict.trouble) verdict.trouble->raise();
      break;
    }
    std::set<int> absent(verdict.gone.begin(), verdict.gone.end());
    absent.insert(verdict.late.begin(), verdict.late.end());
    std::erase_if(survivors_, [&](int rank) { return absent.contains(rank); });
    const auto me = std::ranges::find(survivors_, old.global_ranks[old.rank]);
    if (!verdict.late.empty() && me == survivors_.begin()) {
      log::write(log::Warning,
                 fmt::format("group \"{}\" goes on without {}, for not calling shrink() in time",
                             old.id, format_ranks(verdict.late)));
    }

    if (successor) successor->replaced_ = true;
    successor = create(family_, {fmt::format("{}/shrunk{}", old.id, rounds_),
                                 static_cast<int>(me - survivors_.begin()), survivors_});
    trouble.reset();
    try {
      // After this, all members listen for notices about the new group, so none can miss one.
      successor->health_.meet("listening", {});
      successor->connect();
    } catch (const Error&) {
      trouble = successor->health_.fail(Failure::current());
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
