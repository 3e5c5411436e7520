#include "group/group_impl.h"

#include <fmt/format.h>

#include "base/log.h"
#include "group/gpu/exit_status.h"

namespace rankwise::group {

GroupImpl::GroupImpl(const std::shared_ptr<JobContext>& owner, Identity identity,
                     coordinator::ClientPtr coordinator)
    : job(owner),
      context(std::move(identity), job->timeout, std::move(coordinator), job->world_coordinator,
              *job->recent_failure,
              [this] { return state_ == State::Replaced || state_ == State::ShrinkFailed; }) {}

std::shared_ptr<GroupImpl> GroupImpl::create(const std::shared_ptr<JobContext>& job,
                                             Identity identity) {
  auto coordinator = job->add_group();
  coordinator->hold(identity.id);
  return {new GroupImpl(job, std::move(identity), std::move(coordinator)), destroy};
}

void GroupImpl::destroy(GroupImpl* group) {
  if (group->fork_guard.forked()) return;  // Its threads and its mapping are not in this process.
  // A callback may drop the last handle on a thread that closing has to join.
  if (NoInterruptScope::active())
    return start_thread("rankwise-close", [group] { destroy(group); }).detach();
  try {
    group->close_alone(false);
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt only cuts the lingering short.
  }
  if (group->gpu) note_unreported_failure(*group->gpu);
  delete group;
}

void GroupImpl::connect(GpuAncestry ancestry) {
  const Identity& group = identity();
  const std::string secret = job->coordinator()->secret();
  const backends::Setup setup{
      group.rank,
      group.size(),
      context,
      context.oob,
      context.stalls.timeout(),
      [&](std::string_view label) { return net::sign(secret, encode(group.id, label)); },
      [this](std::string_view name) { context.stalls.barrier(name); },
      [this] { context.errors.check_wait(); }};
  try {
    backend = job->make_backend(group, setup);
  } catch (const std::exception&) {
    Failure failure = Failure::current();
    if (failure.kind == Failure::Other) {
      failure = {Failure::Rendezvous,
                 fmt::format("{} could not set up group \"{}\": {}", context.client.own_name(),
                             group.id, failure.message),
                 {group.global_rank()}};
    }
    context.errors.fail(failure).raise();
  } catch (...) {
    context.errors.abort("was interrupted");
    throw;
  }
  if (const auto coordinator = job->coordinator()) coordinator->note_formed(group.id);
  backend_name_ = backend->name();
  context.note_backend(backend_name_, job->encrypts_arrays);
  context.errors.set_waker([raw = backend.get()] { raw->wake(); });
  sequencer.emplace(*backend, context);
  progress.emplace(backend, context);
  gpu.emplace(weak_from_this(), *job, context, *sequencer, *progress);
  if (!job->gpu_backend.empty() && gpu->connect(std::move(ancestry)))
    backend_name_ = job->gpu_backend;
  log::write(log::Info,
             fmt::format("rank {} of {} joined group \"{}\" on {}, with {} kernels", group.rank,
                         group.size(), group.id, backend_name_, simd_level()));
}

void GroupImpl::adopt(const std::shared_ptr<GroupImpl>& subgroup) {
  subgroup->is_root_ = false;
  subgroup->descendants_ = descendants_;
  const std::lock_guard lock(descendants_->mutex);
  std::erase_if(descendants_->groups, [](const auto& each) { return each.expired(); });
  descendants_->groups.push_back(subgroup);
}

GroupImpl::State GroupImpl::advance(State next) {
  State before = state_;
  while (before < next && !state_.compare_exchange_weak(before, next)) {
  }
  if (before < State::ShrinkFailed && next >= State::ShrinkFailed) {
    if (const auto coordinator = job->coordinator())
      coordinator->opt_out(identity().id, RankRuns::of(identity().global_ranks));
  }
  return before;
}

void GroupImpl::drain() {
  constexpr Seconds kBetweenChecks{0.25};
  if (fork_guard.forked() || NoInterruptScope::active()) return;
  const StallDetector::Blocked blocked(context.stalls);
  const Deadline for_sends(context.stalls.timeout());
  Deadline next_check(kBetweenChecks);
  Stall stall;
  // It takes two checks in a row, since one could catch a rank in a wait that is just ending.
  int deadlocks = 0;
  poll_until(Deadline::never(), [&] {
    const std::vector<int> receivers =
        for_sends.passed() ? std::vector<int>{} : progress->awaited_receivers();
    if (context.errors.failed() || (receivers.empty() && !sequencer->has_started_calls()))
      return true;
    context.stalls.register_wait(stall, [&] {
      return diagnostics::Wait{"the sends that it started before its exit",
                               RankRuns::of(identity().to_global(receivers))};
    });
    if (!next_check.passed()) return false;
    deadlocks = context.stalls.is_deadlocked() ? deadlocks + 1 : 0;
    next_check = Deadline(kBetweenChecks);
    return deadlocks == 2;
  });
  if (deadlocks < 2) gpu->drain(true);
}

void GroupImpl::replace() {
  sequencer->drain();
  gpu->finish_set_up();
  gpu->drain(true);
  progress->flush();
  const std::lock_guard teardown(teardown_);
  advance(State::Replaced);
  context.errors.replace();
  if (const std::exception_ptr interrupt = release()) std::rethrow_exception(interrupt);
}

void GroupImpl::close(bool drain) {
  if (fork_guard.forked()) return;
  std::vector<std::weak_ptr<GroupImpl>> groups;
  if (is_root_) {
    const std::lock_guard lock(descendants_->mutex);
    groups = descendants_->groups;
  }
  groups.push_back(weak_from_this());
  std::optional<Failure> unreported;
  for (const auto& each : groups) {
    const auto group = each.lock();
    if (!group) continue;
    group->close_alone(drain);
    ErrorState& errors = group->context.errors;
    if (drain && group->gpu->failed_after_return() && errors.mark_reported())
      unreported = errors.failure();
  }
  if (unreported) unreported->raise();
}

void GroupImpl::close_alone(bool drain) {
  if (NoInterruptScope::active()) {
    // This thread may be inside a call, so it cannot wait for the calls. The rest is done later.
    advance(State::Closing);
    context.errors.close();
    return context.errors.leave();
  }
  if (drain && sequencer) sequencer->drain();
  std::exception_ptr interrupt;
  try {
    if (gpu) {
      gpu->finish_set_up();
      gpu->drain(drain);
    }
    if (progress) progress->flush();
  } catch (...) {
    interrupt = std::current_exception();
  }

  std::unique_lock teardown(teardown_);
  const State before = advance(State::Closed);
  if (before == State::Closed) return;
  const bool failed =
      (before == State::Open || before == State::ShrinkInterrupted) && context.errors.failed();
  context.errors.close();
  if (const std::exception_ptr later = release()) interrupt = later;
  if (gpu) gpu->take_origin();
  context.unsubscribe();
  teardown.unlock();

  job->remove_group(failed || interrupt);
  if (interrupt) std::rethrow_exception(interrupt);
}

std::exception_ptr GroupImpl::release() {
  if (backend && gpu) {
    const NoInterruptScope uninterrupted;
    sequencer->drain();
    sequencer->stop();
    progress->stop();
    gpu->stop();
  }
  std::exception_ptr interrupt;
  try {
    if (backend) backend->finish();
  } catch (...) {
    interrupt = std::current_exception();
  }
  context.errors.set_waker(nullptr);
  context.errors.leave();
  backend.reset();
  return interrupt;
}

}  // namespace rankwise::group
