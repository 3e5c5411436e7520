#include "backends/nccl/handle.h"

#include <utility>

#include "base/deadline.h"

namespace rankwise::backends::nccl {
namespace {

/// Finalizing may wait for the host's other ranks, which need not close when this one does.
constexpr Seconds kFinalizeTime{2};

ncclConfig_t config_for(Handle::Mode mode) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = mode == Handle::Blocking ? 1 : 0;
  config.splitShare = mode == Handle::Sharing ? 1 : 0;
  return config;
}

ncclUniqueId id_from(std::string_view bytes) {
  ncclUniqueId id{};
  bytes.copy(id.internal, sizeof id.internal);
  return id;
}

}  // namespace

void Handle::require_open() const {
  if (closed_) throw Error("the NCCL communicator has ended");
}

std::unique_lock<std::mutex> Handle::use() {
  std::unique_lock lock(mutex_);
  require_open();
  return lock;
}

ncclResult_t Handle::state() const {
  ncclResult_t result = ncclSuccess;
  const ncclResult_t asked = nccl_.ncclCommGetAsyncError(comm_, &result);
  return asked == ncclSuccess ? result : asked;
}

void Handle::await_idle() {
  const auto is_idle = [this] {
    const auto lock = use();
    return nccl_.check(state());
  };
  spin_until(is_idle, [] {});
}

void Handle::initialise(const GpuJoin& how, Mode mode) {
  ncclConfig_t config = config_for(mode);
  auto lock = use();
  nccl_.check(
      nccl_.ncclCommInitRankConfig(&comm_, how.size, id_from(how.unique_id), how.rank, &config));
  lock.unlock();
  await_idle();
}

template <class Call>
void Handle::derive_from(Handle& source, Call call) {
  auto source_lock = source.use();
  nccl_.check(call(source.comm_, &source.derived_));
  source_lock.unlock();
  source.await_idle();
  source_lock = source.use();
  const auto lock = use();  // If this throws, the source's release takes the new one with it.
  comm_ = std::exchange(source.derived_, nullptr);
}

void Handle::split_from(Handle& source, int color, int key, Mode mode) {
  ncclConfig_t config = config_for(mode);
  derive_from(source, [&](ncclComm_t from, ncclComm_t* made) {
    return nccl_.ncclCommSplit(from, color < 0 ? NCCL_SPLIT_NOCOLOR : color, key, made, &config);
  });
}

void Handle::shrink_from(Handle& source, std::vector<int> excluded) {
  constexpr int kNoCallsToAbort = 0;
  ncclConfig_t config = config_for(NonBlocking);
  derive_from(source, [&](ncclComm_t from, ncclComm_t* made) {
    return nccl_.shrink(from, excluded.data(), static_cast<int>(excluded.size()), made, &config,
                        kNoCallsToAbort);
  });
}

void Handle::grow_from(Handle* source, const GpuJoin& how) {
  ncclConfig_t config = config_for(NonBlocking);
  const ncclUniqueId id = id_from(how.unique_id);
  {
    const auto source_lock = source != nullptr ? source->use() : std::unique_lock<std::mutex>();
    const auto lock = use();
    nccl_.check(source == nullptr ? nccl_.grow(nullptr, how.size, &id, how.rank, &comm_, &config)
                                  : nccl_.grow(source->comm_, how.size,
                                               how.rank == 0 ? &id : nullptr, -1, &comm_, &config));
    if (source != nullptr) source->has_unused_grow_id_ = false;
  }
  await_idle();
}

bool Handle::is_usable() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && !closed_ && !has_unused_grow_id_ && state() == ncclSuccess;
}

std::shared_ptr<IdleCommunicator> Handle::split(int color, int key) {
  auto part = std::make_shared<Handle>(nccl_);
  part->split_from(*this, color, key, Sharing);
  return color < 0 ? nullptr : part;
}

std::string Handle::make_grow_id() {
  const auto lock = use();
  has_unused_grow_id_ = true;
  ncclUniqueId id;
  nccl_.check(nccl_.get_grow_id(comm_, &id));
  return {id.internal, sizeof id.internal};
}

void Handle::check() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && !closed_) nccl_.check(state());
}

bool Handle::close(Seconds limit) {
  closed_ = true;
  return poll_until(Deadline(limit),
                    [this] { return std::unique_lock(mutex_, std::try_to_lock).owns_lock(); });
}

void Handle::release(bool orderly) noexcept {
  const NoInterruptScope uninterrupted;
  closed_ = true;
  const std::lock_guard lock(mutex_);
  if (comm_ == nullptr) return;
  ncclResult_t result = orderly ? nccl_.ncclCommFinalize(comm_) : ncclInternalError;
  poll_until(Deadline(kFinalizeTime), [&] {
    if (result == ncclInProgress) result = state();
    return result != ncclInProgress;
  });
  const auto function = result == ncclSuccess ? nccl_.ncclCommDestroy : nccl_.ncclCommAbort;
  function(std::exchange(comm_, nullptr));
  // Only now is NCCL's own thread sure to have ended.
  if (derived_ != nullptr) nccl_.ncclCommAbort(std::exchange(derived_, nullptr));
}

}  // namespace rankwise::backends::nccl
