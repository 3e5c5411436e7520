// The entry of every call. It has the arguments checked, and hands the call to the Sequencer, the
// ProgressEngine or the GpuQueue.
#include <fmt/format.h>

#include <array>

#include "base/hooks.h"
#include "group/blocking_messages.h"
#include "group/checks.h"
#include "group/empty.h"
#include "group/gpu/host_staging.h"
#include "group/group_impl.h"
#include "group/grow.h"
#include "rankwise/group.h"

namespace rankwise {
namespace group {
namespace {

using CompletionPtr = std::shared_ptr<Completion>;

void refuse_call(GroupImpl& group, const Op& op, std::string_view reason) {
  if (group.fork_guard.forked() || group.context.errors.failed()) return;
  reason = reason.substr(0, kMaxReasonBytes);
  is_message(op.kind) ? group.progress->refuse(op, reason)
                      : group.sequencer->refuse(std::string(reason));
}

/// Makes a call. If this rank refuses it, the ranks that expect it are told.
template <class Call>
[[gnu::always_inline]] inline auto guarded(GroupImpl& group, const Op& op, Call call) {
  hooks::before_call();
  try {
    return call();
  } catch (const std::invalid_argument& error) {
    refuse_call(group, op, error.what());
    throw;
  } catch (const ReentrantCallError& error) {
    if (!is_message(op.kind)) refuse_call(group, op, error.what());
    throw;
  } catch (...) {
    group.context.errors.mark_reported();
    throw;
  }
}

Op checked_probe(GroupImpl& group, int src, std::int64_t tag) {
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  const Op probe{.kind = OpKind::Probe, .peer = src, .tag = tag};
  check_message(probe, group.identity());
  return probe;
}

int run_on_host(GroupImpl& group, const Op& op) {
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  if (!is_message(op.kind)) {
    Signature signature = check_collective(op, group.identity());
    group.sequencer->run(op, signature);
    return -1;
  }
  check_message(op, group.identity());
  return run_message(group, op);
}

std::vector<CompletionPtr> start_host_messages(GroupImpl& group, std::span<const Op> ops) {
  std::vector<TransferPtr> transfers;
  transfers.reserve(ops.size());
  for (const Op& op : ops) {
    check_message(op, group.identity());
    transfers.push_back(std::make_shared<Transfer>(op));
  }
  group.progress->post(transfers, true);
  return {transfers.begin(), transfers.end()};
}

CompletionPtr start_on_host(GroupImpl& group, const Op& op) {
  if (is_message(op.kind)) return start_host_messages(group, {&op, 1}).front();
  return group.sequencer->start(op, check_collective(op, group.identity()));
}

CompletionPtr finished(int sender) {
  auto call = std::make_shared<Completion>();
  call->finish(std::nullopt, sender);
  return call;
}

Gpu check_gpu_call(const GroupImpl& group, const Op& op) {
  is_message(op.kind) ? check_message(op, group.identity())
                      : void(check_collective(op, group.identity()));
  if (group.job->gpu_route == JobContext::NoGpu) {
    refuse(op, "the buffers are on a GPU, and the group was made with device=\"cpu\"");
  }
  return check_placement(op);
}

void keep_until_done(Completion& call, std::shared_ptr<void> staging) {
  if (call.is_message() && !static_cast<Transfer&>(call).sends()) {
    // A receive may be cancelled after it has finished, and then its message is read again.
    static_cast<Transfer&>(call).destination_owner = staging;
  }
  call.add_done_callback([staging = std::move(staging)] {});
}

/// Puts the call on the caller's stream, or if it is `async` on the group's own.
CompletionPtr enqueue_on_gpu(GroupImpl& group, const Op& op, bool async) {
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  const Gpu where = check_gpu_call(group, op);
  if (group.job->gpu_route == JobContext::Direct) {
    if (is_message(op.kind)) {
      const auto calls = group.gpu->messages({&op, 1}, where, async);
      if (!calls.empty()) return calls.front();
    } else if (auto call = group.gpu->collective(op, check_collective(op, group.identity()), where,
                                                 async)) {
      return call;
    }
  }
  const auto staging = std::make_shared<HostStaging>(op, where, group.context);
  const bool uneven = op.kind == OpKind::AllGatherV || op.kind == OpKind::AllToAllV;
  if (!async || uneven) return finished(run_on_host(group, staging->op()));
  auto call = start_on_host(group, staging->op());
  keep_until_done(*call, staging);
  return call;
}

/// Starts a batch in which some of the messages are on a GPU.
std::vector<CompletionPtr> start_mixed_messages(GroupImpl& group, std::span<const Op> ops) {
  require_not_reentrant();
  const bool may_be_direct = group.job->gpu_route == JobContext::Direct;
  std::vector<Op> on_gpu;
  std::optional<Gpu> shared;
  for (const Op& op : ops) {
    check_message(op, group.identity());
    if (!is_on_gpu(op)) continue;
    const Gpu where = check_gpu_call(group, op);
    if (may_be_direct && shared.value_or(where) != where) {
      throw std::invalid_argument("batch_p2p: the GPU buffers differ in their device or stream");
    }
    shared = where;
    on_gpu.push_back(op);
  }

  // The GPU's messages start first, because only they can still be refused.
  std::vector<CompletionPtr> gpu_calls;
  if (may_be_direct) gpu_calls = group.gpu->messages(on_gpu, shared.value(), true);
  const bool direct = !gpu_calls.empty();

  std::vector<Op> on_host;
  std::vector<std::shared_ptr<HostStaging>> staging(ops.size());
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    if (!is_on_gpu(op)) {
      on_host.push_back(op);
    } else if (!direct) {
      staging[i] = std::make_shared<HostStaging>(op, check_placement(op), group.context);
      on_host.push_back(staging[i]->op());
    }
  }
  const auto host_calls = start_host_messages(group, on_host);

  std::vector<CompletionPtr> calls;
  auto next_on_gpu = gpu_calls.begin();
  auto next_on_host = host_calls.begin();
  for (std::size_t i = 0; i < ops.size(); ++i) {
    calls.push_back(direct && is_on_gpu(ops[i]) ? *next_on_gpu++ : *next_on_host++);
    if (staging[i]) keep_until_done(*calls.back(), staging[i]);
  }
  return calls;
}

}  // namespace
}  // namespace group

int Group::run(const Op& op) const {
  return group::guarded(*impl_, op, [&] {
    if (!group::is_on_gpu(op)) [[likely]]
      return group::run_on_host(*impl_, op);
    const auto call = group::enqueue_on_gpu(*impl_, op, false);
    return !call->stream() ? call->sender() : op.kind == OpKind::Recv ? op.peer : -1;
  });
}

Work Group::start(const Op& op) const {
  return group::guarded(*impl_, op, [&] {
    impl_->fork_guard.require_same_process("group");
    return Work(group::is_on_gpu(op) ? group::enqueue_on_gpu(*impl_, op, true)
                                     : group::start_on_host(*impl_, op),
                impl_);
  });
}

Work Group::enqueue(const Op& op) const {
  return group::guarded(*impl_, op, [&] {
    return Work(group::is_on_gpu(op) ? group::enqueue_on_gpu(*impl_, op, false)
                                     : group::finished(group::run_on_host(*impl_, op)),
                impl_);
  });
}

std::vector<Work> Group::batch_p2p(std::span<const Op> ops) const try {
  hooks::before_call();
  impl_->fork_guard.require_same_process("group");
  const auto start = std::ranges::any_of(ops, group::is_on_gpu) ? group::start_mixed_messages
                                                                : group::start_host_messages;
  std::vector<Work> works;
  works.reserve(ops.size());
  for (auto& call : start(*impl_, ops)) works.push_back(Work(std::move(call), impl_));
  return works;
} catch (const std::invalid_argument& error) {
  refuse(ops, error.what());
  throw;
} catch (...) {
  impl_->context.errors.mark_reported();
  throw;
}

int Group::sendrecv(ConstBuffer x, std::optional<int> dst, Buffer out, std::optional<int> src,
                    std::int64_t tag) const {
  const Op send = Op::send(x, dst.value_or(0), tag);
  const Op receive = Op::recv(out, src.value_or(0), tag);
  return sendrecv(dst ? &send : nullptr, src ? &receive : nullptr);
}

int Group::sendrecv(const Op* send, const Op* receive) const {
  if (send == nullptr || receive == nullptr) {
    if (send != nullptr || receive != nullptr) return run(send != nullptr ? *send : *receive);
    impl_->context.errors.report_if_failed();
    return -1;
  }
  const bool on_gpu = group::is_on_gpu(*send) || group::is_on_gpu(*receive);
  try {
    impl_->fork_guard.require_same_process("group");
    group::require_not_reentrant();
    group::check_exchange(*send, *receive, impl_->identity());
    if (!on_gpu) {
      hooks::before_call();
      return group::exchange_on_host(*impl_, *send, *receive);
    }
  } catch (const std::invalid_argument& error) {
    refuse(std::array{*send, *receive}, error.what());
    throw;
  } catch (...) {
    impl_->context.errors.mark_reported();
    throw;
  }
  const std::vector<Work> works = batch_p2p(std::array{*receive, *send});
  try {
    works[1].wait();
  } catch (...) {
    // A receive through host memory must let go of its buffer first.
    if (!works[0].state_->stream()) works[0].wait();
    throw;
  }
  return works[0].wait();
}

Message Group::probe(int src, std::int64_t tag) const try {
  const auto probe = group::run_transfer(*impl_, group::checked_probe(*impl_, src, tag));
  return group::message_of(probe->sender(), probe->matched);
} catch (const Error&) {
  impl_->context.errors.mark_reported();
  throw;
}

std::optional<Message> Group::try_probe(int src, std::int64_t tag) const try {
  return impl_->progress->look(group::checked_probe(*impl_, src, tag));
} catch (const Error&) {
  impl_->context.errors.mark_reported();
  throw;
}

Group Group::split_by_host() const { return split(impl_->identity().hosts[rank()]).value(); }

std::optional<Group> Group::split(std::optional<std::int64_t> color,
                                  std::optional<std::int64_t> key) const {
  auto made = group::guarded(*impl_, Op::barrier(),
                             [&] { return group::split(*impl_, color, key.value_or(rank())); });
  return made ? std::optional(Group(std::move(made))) : std::nullopt;
}

std::optional<Group> Group::new_group(const std::vector<int>& ranks) const {
  auto made =
      group::guarded(*impl_, Op::barrier(), [&] { return group::new_group(*impl_, ranks); });
  return made ? std::optional(Group(std::move(made))) : std::nullopt;
}

std::shared_ptr<std::byte> Group::empty(std::size_t count, std::size_t element_bytes) const {
  return group::guarded(*impl_, Op::barrier(),
                        [&] { return group::empty(*impl_, count, element_bytes); });
}

Group Group::grow(std::optional<Seconds> timeout) const {
  auto larger = group::guarded(*impl_, Op::barrier(), [&] { return group::grow(*impl_, timeout); });
  return larger ? Group(std::move(larger)) : *this;
}

void Group::refuse(std::string_view reason) const {
  group::refuse_call(*impl_, Op::barrier(), reason);
}

void Group::refuse(std::span<const Op> messages, std::string_view reason) const {
  const auto has_peer = [this](const Op& op) {
    return (op.peer >= 0 && op.peer < size()) || (op.peer == kAnySource && !group::is_send(op));
  };
  for (const Op& message : messages) {
    if (group::is_message(message.kind) && has_peer(message)) {
      group::refuse_call(*impl_, message, reason);
    }
  }
}

}  // namespace rankwise
