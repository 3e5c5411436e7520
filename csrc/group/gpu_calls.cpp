// A group's calls on GPU buffers: they go to its GpuQueue, or through host memory.

#include <fmt/core.h>

#include "group/checks.h"
#include "group/group_impl.h"
#include "group/gpu/host_staging.h"

namespace rankwise::group {

Gpu GroupImpl::check_gpu(const Op& op) const {
  is_message(op.kind) ? check_message(op, identity()) : void(check_collective(op, identity()));
  if (job().gpu_route == Job::NoGpu) {
    throw std::invalid_argument(
        fmt::format("{}: the buffers are on a GPU, and the group was made with device=\"cpu\"",
                    to_string(op.kind)));
  }
  return check_placement(op);
}

std::shared_ptr<Completion> GroupImpl::finished(int sender) {
  auto call = std::make_shared<Completion>(weak_from_this());
  call->finish(std::nullopt, sender);
  return call;
}

void GroupImpl::keep_staged(Completion& call, std::shared_ptr<void> staged) {
  if (call.is_message() && !static_cast<Transfer&>(call).sends()) {
    // A receive may be cancelled after it has finished, and then its message is read again.
    static_cast<Transfer&>(call).landing_owner = staged;
  }
  call.add_done_callback([staged = std::move(staged)] {});
}

std::optional<Failure> GroupImpl::unreported_failure() {
  if (!gpu_ || told_) return std::nullopt;
  const bool failed_after_return = failed_after_return_ || gpu_->fails_after_return_at_exit();
  if (!failed_after_return || told_.exchange(true)) return std::nullopt;
  if (health_.failed()) return health_.failure();
  return Failure{
      Failure::Timeout,
      fmt::format("the ranks of group \"{}\" had not confirmed it at exit", identity().id)};
}

std::shared_ptr<Completion> GroupImpl::enqueue(const Op& op, bool on_side_stream) {
  if (!is_on_gpu(op)) return finished(run(op));
  fork_guard_.require_same_process("group");
  require_not_reentrant();
  const Gpu where = check_gpu(op);
  return telling([&] {
    if (job().gpu_route == Job::Direct) {
      if (is_message(op.kind)) return gpu_->messages({&op, 1}, where, on_side_stream).front();
      return gpu_->collective(op, check_collective(op, identity()), where, on_side_stream);
    }
    const auto staged = std::make_shared<HostStaging>(op, where, health_);
    const bool uneven = op.kind == OpKind::AllGatherV || op.kind == OpKind::AllToAllV;
    if (!on_side_stream || uneven) return finished(run(staged->op()));
    auto call = start(staged->op());
    keep_staged(*call, staged);
    return call;
  });
}

std::vector<std::shared_ptr<Completion>> GroupImpl::start_gpu_messages(std::span<const Op> ops) {
  require_not_reentrant();
  std::vector<Op> on_gpu;
  std::vector<Op> on_host;
  std::vector<std::shared_ptr<HostStaging>> staged(ops.size());
  std::optional<Gpu> shared;
  const bool direct = job().gpu_route == Job::Direct;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    check_message(op, identity());
    if (!is_on_gpu(op)) {
      on_host.push_back(op);
    } else if (const Gpu where = check_gpu(op); !direct) {
      staged[i] = std::make_shared<HostStaging>(op, where, health_);
      on_host.push_back(staged[i]->op());
    } else if (shared.value_or(where) == where) {
      shared = where;
      on_gpu.push_back(op);
    } else {
      throw std::invalid_argument("batch_p2p: the GPU buffers differ in their device or stream");
    }
  }

  // The GPU's go first, because only they can still be refused.
  std::vector<std::shared_ptr<Completion>> gpu_calls;
  if (shared) gpu_calls = telling([&] { return gpu_->messages(on_gpu, *shared, true); });
  const auto transfers = start_messages(on_host);
  std::vector<std::shared_ptr<Completion>> calls;
  auto message = gpu_calls.begin();
  auto transfer = transfers.begin();
  for (std::size_t i = 0; i < ops.size(); ++i) {
    calls.push_back(direct && is_on_gpu(ops[i]) ? *message++ : *transfer++);
    if (staged[i]) keep_staged(*calls.back(), staged[i]);
  }
  return calls;
}

}  // namespace rankwise::group
