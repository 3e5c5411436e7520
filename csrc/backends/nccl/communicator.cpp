#include "backends/nccl/communicator.h"

#include <utility>

#include "base/deadline.h"
#include "base/environment.h"

namespace rankwise::backends::nccl {
namespace {

/// Finalizing may wait for the host's other ranks, which need not close when this one does.
constexpr Seconds kFinalizeTime{2};

/// A launch that takes longer than this is waiting for a peer or for the GPU.
constexpr Seconds kLaunchTime{0.05};

}  // namespace

void Communicator::require_open() const {
  if (ended_) throw Error("the NCCL communicator has ended");
}

std::unique_lock<std::mutex> Communicator::use(Handle& handle) {
  std::unique_lock lock(handle.mutex);
  require_open();
  return lock;
}

ncclResult_t Communicator::state_of(const Handle& handle) const {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = nccl_.ncclCommGetAsyncError(handle.comm, &state);
  return asked == ncclSuccess ? state : asked;
}

void Communicator::await_parent() {
  const auto is_ready = [this] {
    const auto lock = use(parent_);
    return nccl_.check(state_of(parent_));
  };
  spin_until(is_ready, [] {});
}

void Communicator::join(int rank, int size, std::string_view unique_id) {
  ncclUniqueId id{};
  unique_id.copy(id.internal, sizeof id.internal);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.splitShare = 1;
  auto lock = use(parent_);
  nccl_.check(nccl_.ncclCommInitRankConfig(&parent_.comm, size, id, rank, &config));
  lock.unlock();
  await_parent();

  // The variable overrides the configuration. NCCL has by now copied its files' settings there too.
  const bool shares = env::setting("NCCL_COMM_SPLIT_SHARE_RESOURCES").value_or("1") == "1";
  config.blocking = shares ? 1 : 0;
  config.splitShare = 0;
  lock = use(parent_);
  nccl_.check(nccl_.ncclCommSplit(parent_.comm, 0, rank, &child_.comm, &config));
  lock.unlock();
  await_parent();
  joined_ = true;
}

void Communicator::check() {
  if (!joined_) return;
  // While the child is in a launch, the parent still reports the errors of what they share.
  for (Handle* handle : {&parent_, &child_}) {
    const std::unique_lock lock(handle->mutex, std::try_to_lock);
    if (lock && !ended_) nccl_.check(state_of(*handle));
  }
}

void Communicator::release(Handle& handle, bool orderly) const {
  if (handle.comm == nullptr) return;
  ncclResult_t state = orderly ? nccl_.ncclCommFinalize(handle.comm) : ncclInternalError;
  poll_until(Deadline(kFinalizeTime), [&] {
    if (state == ncclInProgress) state = state_of(handle);
    return state != ncclInProgress;
  });
  const auto function = state == ncclSuccess ? nccl_.ncclCommDestroy : nccl_.ncclCommAbort;
  function(std::exchange(handle.comm, nullptr));
}

void Communicator::end(bool orderly) noexcept {
  const NoInterruptScope uninterrupted;
  ended_ = true;
  const std::lock_guard parent_lock(parent_.mutex);
  std::unique_lock child_lock(child_.mutex, std::defer_lock);
  // Until the split has ended, NCCL's own thread may still write the child's handle.
  if (!joined_ || !poll_until(Deadline(kLaunchTime), [&] { return child_lock.try_lock(); })) {
    orderly = false;
    release(parent_, orderly);
    child_lock.lock();
  }
  release(child_, orderly);
  release(parent_, orderly);
}

}  // namespace rankwise::backends::nccl
