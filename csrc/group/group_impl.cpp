// A group's calls. Its making and its end are in lifecycle.cpp and shrink.cpp, and GPU buffers in
// gpu_calls.cpp.

#include "group/group_impl.h"

#include <fmt/core.h>

#include "group/checks.h"

namespace rankwise::group {
namespace {

constexpr std::size_t kMaxReasonBytes = 4096;

}  // namespace

int GroupImpl::run(const Op& op) {
  if (is_on_gpu(op)) [[unlikely]] {
    const auto call = enqueue(op, false);
    return !call->stream() ? call->sender() : op.kind == OpKind::Recv ? op.peer : -1;
  }
  fork_guard_.require_same_process("group");
  require_not_reentrant();
  if (!is_message(op.kind)) {
    backends::Signature signature = check_collective(op, identity());
    telling([&] { sequencer_->run(op, signature); });
    return -1;
  }
  check_message(op, identity());
  if (progress_->attempt(op)) return is_send(op) ? -1 : op.peer;
  const auto transfer = std::make_shared<Transfer>(std::weak_ptr<GroupImpl>(), op);
  telling([&] {
    progress_->post({&transfer, 1}, false);
    if (!transfer->done()) progress_->wait(*transfer, Deadline::never());
  });
  if (transfer->failure()) raise(*transfer->failure());
  return transfer->sender();
}

std::shared_ptr<Completion> GroupImpl::start(const Op& op) {
  if (is_message(op.kind)) return start_messages({&op, 1}).front();
  if (is_on_gpu(op)) return enqueue(op, true);
  fork_guard_.require_same_process("group");
  auto call = std::make_shared<AsyncCall>(weak_from_this());
  telling([&] { sequencer_->start(op, check_collective(op, identity()), call); });
  return call;
}

std::vector<std::shared_ptr<Completion>> GroupImpl::start_messages(std::span<const Op> ops) {
  fork_guard_.require_same_process("group");
  if (std::ranges::any_of(ops, is_on_gpu)) return start_gpu_messages(ops);
  std::vector<TransferPtr> transfers;
  transfers.reserve(ops.size());
  for (const Op& op : ops) {
    check_message(op, identity());
    transfers.push_back(std::make_shared<Transfer>(weak_from_this(), op));
  }
  telling([&] { progress_->post(transfers, true); });
  return {transfers.begin(), transfers.end()};
}

void GroupImpl::await(Completion& call, const Deadline& deadline) {
  if (call.is_message()) return progress_->wait(static_cast<Transfer&>(call), deadline);
  if (call.stream()) {
    return call.wait(deadline, [this] {
      require_healthy();
      telling([this] { health_.check_interrupt(); });
    });
  }
  sequencer_->await(static_cast<AsyncCall&>(call), deadline);
}

void GroupImpl::refuse(const Op& op, std::string_view reason) {
  if (fork_guard_.forked() || health_.failed()) return;
  reason = reason.substr(0, kMaxReasonBytes);
  is_message(op.kind) ? progress_->refuse(op, reason) : sequencer_->refuse(std::string(reason));
}

bool GroupImpl::cancel(const std::shared_ptr<Completion>& call) {
  const auto transfer = call->is_message() ? std::static_pointer_cast<Transfer>(call) : nullptr;
  if (transfer ? transfer->sends() : !call->receives_on_gpu()) return false;
  require_not_reentrant();
  if (!call->cancel()) return false;
  if (transfer) {
    progress_->cancel(transfer);
  } else {
    health_.abort("cancelled a receive on a GPU, which NCCL cannot withdraw");
  }
  return true;
}

void GroupImpl::raise(const Failure& failure) {
  health_.give_up(failure);
  told_ = true;
  failure.raise();
}

JobStatus GroupImpl::histories() const {
  fork_guard_.require_same_process("group");
  const auto coordinator = closed_ ? nullptr : job().coordinator();
  if (coordinator) return coordinator->histories();
  const Process self = Process::self();
  const int rank = identity().global_ranks[identity().rank];
  return {{rank, RankStatus::Answered, self.host, self.pid, {witness_.status(false)}}};
}

void GroupImpl::abort(std::string_view reason) {
  if (fork_guard_.forked()) return;
  health_.abort(reason.empty() ? "called abort()"
                               : fmt::format("gave up: {}", reason.substr(0, kMaxReasonBytes)));
}

}  // namespace rankwise::group
