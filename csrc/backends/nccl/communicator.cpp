#include "backends/nccl/communicator.h"

#include <utility>

#include "base/deadline.h"
#include "base/environment.h"

namespace rankwise::backends::nccl {
namespace {

/// A launch that takes longer than this is waiting for a peer or for the GPU.
constexpr Seconds kLaunchTime{0.05};

}  // namespace

std::shared_ptr<Handle> Communicator::involve(std::shared_ptr<Handle> handle) {
  const std::lock_guard lock(mutex_);
  if (ended_) throw Error("the NCCL communicator has ended");
  if (handle) involved_.push_back(handle);
  return handle;
}

std::shared_ptr<Handle> Communicator::make_idle(const GpuJoin& how) {
  auto source = involve(std::static_pointer_cast<Handle>(how.source));
  if (how.way == GpuJoin::Shrink && how.excluded.empty()) return source;
  auto idle = involve(std::make_shared<Handle>(nccl_));
  if (how.way == GpuJoin::Afresh) idle->initialise(how, Handle::NonBlocking);
  if (how.way == GpuJoin::Shrink) idle->shrink_from(*source, how.excluded);
  if (how.way == GpuJoin::Grow) idle->grow_from(source.get(), how);
  return idle;
}

std::shared_ptr<IdleCommunicator> Communicator::join(const GpuJoin& how) {
  // The variable overrides every configuration, so with it nothing can be both shared and not.
  const auto forced_sharing = [] { return env::setting("NCCL_COMM_SPLIT_SHARE_RESOURCES"); };
  std::shared_ptr<Handle> idle;
  if (how.way == GpuJoin::Split) {
    parent_ = involve(std::static_pointer_cast<Handle>(how.source));
  } else if (how.way == GpuJoin::Afresh && !how.keeps_idle) {
    parent_ = involve(std::make_shared<Handle>(nccl_));
    parent_->initialise(how, Handle::Sharing);
  } else {
    idle = make_idle(how);
    // NCCL has by now copied its files' settings to the environment too.
    if (forced_sharing() == "1") {
      parent_ = std::exchange(idle, nullptr);
    } else {
      parent_ = involve(std::make_shared<Handle>(nccl_));
      parent_->split_from(*idle, 0, how.rank, Handle::Sharing);
    }
  }
  const bool shares = forced_sharing().value_or("1") == "1";
  child_.split_from(*parent_, 0, how.rank, shares ? Handle::Blocking : Handle::NonBlocking);

  const std::lock_guard lock(mutex_);
  if (ended_) throw Error("the NCCL communicator has ended");
  involved_.clear();
  joined_ = true;
  return idle;
}

void Communicator::check() {
  if (!joined_) return;
  // While the child is in a launch, the parent still reports the errors of what they share.
  parent_->check();
  child_.check();
}

void Communicator::end(bool orderly) noexcept {
  const NoInterruptScope uninterrupted;
  std::unique_lock lock(mutex_);
  ended_ = true;
  const std::vector<std::shared_ptr<Handle>> involved = std::move(involved_);
  lock.unlock();
  for (const auto& handle : involved) handle->abort();
  if (!joined_) return child_.abort();
  if (!child_.close(kLaunchTime)) {
    orderly = false;
    parent_->abort();
  }
  child_.release(orderly);
  parent_->release(orderly);
}

}  // namespace rankwise::backends::nccl
