// How a group is made and closed.

#include <fmt/core.h>

#include <numeric>

#include "base/log.h"
#include "group/group_impl.h"
#include "group/gpu/exit_status.h"

namespace rankwise::group {

GroupImpl::GroupImpl(std::shared_ptr<Family> family, Identity identity,
           std::shared_ptr<store::CoordinatorClient> coordinator)
    : family_(std::move(family)),
      health_(std::move(identity), family_->job->timeout, coordinator, family_->recent),
      witness_(health_, recorder_, replaced_, std::move(coordinator)) {
  const Identity& group = health_.identity();
  const Job& job = *family_->job;
  const int host = job.host_of(group.global_rank());
  for (int rank = 0; rank < group.rank; ++rank) {
    local_rank_ += job.host_of(group.global_ranks[rank]) == host ? 1 : 0;
  }
}

std::shared_ptr<GroupImpl> GroupImpl::create(const std::shared_ptr<Family>& family, Identity identity) {
  std::unique_lock lock(family->mutex);
  auto coordinator = family->job->coordinator();
  if (!coordinator) throw AbortedError("the group was closed while it was being split");
  auto* core = new GroupImpl(family, std::move(identity), std::move(coordinator));
  ++family->open;
  lock.unlock();
  return {core, destroy};
}

void GroupImpl::destroy(GroupImpl* core) {
  if (core->fork_guard_.forked()) return;  // Its threads and its mapping are not in this process.
  // A callback may drop the last handle on a thread that closing has to join.
  if (NoInterruptScope::active()) return start_thread("rankwise-close", [core] { destroy(core); }).detach();
  try {
    core->close_alone(false);
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt only cuts the lingering short.
  }
  if (const auto failure = core->unreported_failure()) fail_exit_status(*failure);
  delete core;
}

void GroupImpl::connect() {
  const Identity& group = identity();
  const std::string secret = family_->job->coordinator()->job_info().secret;
  const backends::Setup setup{
      group.rank,
      group.size(),
      health_,
      health_.oob(),
      health_.timeout(),
      [&](std::string_view label) { return net::sign(secret, encode(group.id, label)); },
      [this](std::string_view name, std::string note) {
        return health_.meet(name, std::move(note));
      },
      [this] { health_.check_wait(); }};
  try {
    backend_ = family_->job->make_backend(group, setup);
  } catch (const std::exception&) {
    Failure failure = Failure::current();
    if (failure.kind == Failure::Other) {
      failure = {Failure::Rendezvous,
                 fmt::format("{} could not set up group \"{}\": {}", health_.name({group.rank}),
                             group.id, failure.message),
                 health_.to_global({group.rank})};
    }
    health_.fail(failure).raise();
  } catch (...) {
    health_.abort("was interrupted");
    throw;
  }
  backend_name_ = backend_->name();
  health_.set_waker([backend = backend_.get()] { backend->wake(); });
  sequencer_.emplace(*backend_, health_, recorder_);
  progress_.emplace(backend_, health_, recorder_);
  gpu_.emplace(weak_from_this(), *family_->job, health_, recorder_, *sequencer_, *progress_);
  if (!job().gpu_backend.empty()) {
    gpu_->connect();
    backend_name_ = job().gpu_backend;
  }
  log::write(log::Info,
             fmt::format("rank {} of {} joined group \"{}\" on {}, with {} kernels", group.rank,
                         group.size(), group.id, backend_name_, simd_level()));
}

std::shared_ptr<GroupImpl> GroupImpl::make(std::shared_ptr<Job> job, int rank, int size) {
  auto family = std::make_shared<Family>();
  family->job = std::move(job);
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  auto core = create(family, {"world", rank, std::move(ranks)});
  core->first_ = true;
  core->connect();
  return core;
}

void GroupImpl::drain() {
  constexpr Seconds kBetweenLooks{0.25};
  if (fork_guard_.forked() || NoInterruptScope::active()) return;
  const Health::Blocked blocked(health_);
  const Deadline for_sends(health_.timeout());
  Deadline next_look(kBetweenLooks);
  backends::Stall stall;
  // One look could catch a rank in a wait that is just ending.
  int deadlocks = 0;
  poll_until(Deadline::never(), [&] {
    const std::vector<int> receivers =
        for_sends.passed() ? std::vector<int>{} : progress_->awaited_receivers();
    if (health_.failed() || (receivers.empty() && !sequencer_->has_started_calls())) return true;
    health_.list_wait(stall, [&] {
      return Wait{"the sends that it started before its exit",
                  store::RankRuns::of(health_.to_global(receivers))};
    });
    if (!next_look.passed()) return false;
    deadlocks = health_.is_deadlocked() ? deadlocks + 1 : 0;
    next_look = Deadline(kBetweenLooks);
    return deadlocks == 2;
  });
  if (deadlocks < 2) gpu_->drain(true);
}

void GroupImpl::close(bool drain) {
  if (fork_guard_.forked()) return;
  Subgroups subgroups;
  if (first_) {
    const std::lock_guard lock(family_->mutex);
    subgroups = *subgroups_;
  }
  std::optional<Failure> untold;
  const auto close_one = [&](GroupImpl& group) {
    group.close_alone(drain);
    if (drain && group.failed_after_return_ && !group.told_.exchange(true)) {
      untold = group.health_.failure();
    }
  };
  for (const auto& each : subgroups) {
    if (const auto subgroup = each.lock()) close_one(*subgroup);
  }
  close_one(*this);
  if (untold) untold->raise();
}

void GroupImpl::close_alone(bool drain) {
  if (NoInterruptScope::active()) {
    // This thread may be inside a call, so it cannot wait for the calls. The rest is done later.
    closed_ = true;
    health_.close();
    excuse();
    return health_.leave();
  }
  if (drain && sequencer_) sequencer_->drain();
  if (gpu_) gpu_->drain(drain);
  std::exception_ptr interrupt;
  try {
    if (progress_) progress_->flush();
  } catch (...) {
    interrupt = std::current_exception();
  }

  std::unique_lock closing(closing_);
  if (std::exchange(left_family_, true)) return;
  const bool failed = health_.failed() && !closed_ && !replaced_;
  closed_ = true;
  health_.close();
  if (const std::exception_ptr later = release()) interrupt = later;
  excuse();
  witness_.leave();
  closing.unlock();

  std::unique_lock lock(family_->mutex);
  family_->failed |= failed;
  const bool last = --family_->open == 0;
  lock.unlock();
  if (last) family_->job->leave(family_->failed || interrupt);
  if (interrupt) std::rethrow_exception(interrupt);
}

std::exception_ptr GroupImpl::release() {
  if (std::exchange(released_, true)) return nullptr;
  if (sequencer_) {
    const NoInterruptScope uninterrupted;
    sequencer_->drain();
    sequencer_->stop();
    progress_->stop();
    failed_after_return_ = gpu_->stop();
  }
  std::exception_ptr interrupt;
  try {
    if (backend_) backend_->finish();
  } catch (...) {
    interrupt = std::current_exception();
  }
  health_.set_waker(nullptr);
  health_.leave();
  backend_.reset();
  return interrupt;
}

void GroupImpl::excuse() {
  const auto coordinator = job().coordinator();
  if (!coordinator || excused_.exchange(true)) return;
  coordinator->publish({store::Notice::Excuse, identity().id, {identity().size()}});
}

}  // namespace rankwise::group
