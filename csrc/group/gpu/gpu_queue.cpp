#include "group/gpu/gpu_queue.h"

#include <fmt/core.h>

#include <algorithm>

#include "group/checks.h"
#include "group/gpu/exit_status.h"

namespace rankwise::group {
namespace {

using enum OpKind;

/// How long an exiting rank waits for the calls that have already returned to its program.
constexpr Seconds kExitTimeout{5};

void check_messages(std::span<const Op> ops, int rank) {
  int unanswered = 0;
  for (const Op& op : ops) {
    if (op.peer == kAnySource) refuse(op, "NCCL cannot receive from any rank; give src");
    if (op.peer == rank) unanswered += op.kind == Send ? 1 : -1;
  }
  if (unanswered != 0) {
    refuse(ops.front(), "on a GPU, a rank's message to itself needs both ends in one batch_p2p");
  }
}

/// One message of a GpuWork.
class GpuMessageWork final : public Completion {
 public:
  static std::shared_ptr<GpuMessageWork> of(const GpuWorkPtr& work, const Op& op) {
    auto message = std::make_shared<GpuMessageWork>(work, op.kind == Recv ? op.peer : -1);
    work->add_done_callback(
        [message] { message->finish(message->work_->failure(), message->from_); });
    return message;
  }

  GpuMessageWork(GpuWorkPtr work, int from) : work_(std::move(work)), from_(from) {}

  std::optional<void*> stream() const override { return work_->stream(); }
  bool receives_on_gpu() const override { return from_ >= 0; }
  int precede(void* stream) override {
    work_->precede(stream);
    return from_;
  }

 private:
  GpuWorkPtr work_;
  int from_;
};

}  // namespace

std::optional<int> GpuQueue::device() const {
  const std::lock_guard lock(mutex_);
  return index_;
}

std::shared_ptr<Watchdog> GpuQueue::watchdog() const {
  const std::lock_guard lock(mutex_);
  return watchdog_;
}

void GpuQueue::await_backend() {
  spin_until([this] { return backend_->idle(); }, [this] { context_.errors.check_wait(); });
}

std::unique_lock<std::mutex> GpuQueue::enter() {
  std::unique_lock queue(queue_, std::defer_lock);
  spin_until([&] { return queue.try_lock(); }, [this] { context_.errors.check_wait(); });
  context_.errors.require_healthy();
  if (watchdog_) return queue;
  try {
    backend_ = job_.make_gpu_backend();
    device_ = &gpu::device(job_.gpu_index());
  } catch (const Error& error) {
    const Identity& group = context_.identity();
    context_.errors
        .fail({Failure::Rendezvous,
               fmt::format("{} cannot use NCCL: {}", context_.client.own_name(), error.what()),
               context_.identity().to_global({group.rank})})
        .raise();
  }
  const std::lock_guard lock(mutex_);
  context_.errors.require_healthy();  // Otherwise stop() may have missed the thread.
  watchdog_ = Watchdog::start(context_, *device_, backend_);
  index_ = device_->index();
  check_at_exit(std::shared_ptr<GpuQueue>(owner_.lock(), this));
  return queue;
}

void GpuQueue::connect() {
  const auto queue = enter();
  try {
    const gpu::Device::Scope scope(*device_);
    join({});
  } catch (const Error&) {
    watchdog_->fail_for_gpu().raise();
  }
}

void GpuQueue::join(Seconds timeout) {
  if (watchdog_->joined()) return;
  const Identity& group = context_.identity();
  std::string unique_id = group.rank == 0 ? backend_->make_unique_id() : "";
  try {
    unique_id = context_.stalls.barrier("gpu", unique_id, timeout).at(0);
  } catch (const TimeoutError& error) {
    context_.errors
        .fail({Failure::Timeout,
               error.what() + std::string(". A group's first GPU call waits for that of every "
                                          "rank. To connect at the start instead, pass device=."),
               error.ranks()})
        .raise();
  }
  side_ = device_->make_stream();
  backend_->join(group.rank, group.size(), unique_id);
  Stall stall;
  const auto delay = [] {
    return Failure{Failure::Timeout,
                   "the set-up of NCCL, which all ranks have begun. NCCL_DEBUG=INFO may say why."};
  };
  spin_until([this] { return backend_->idle(); },
             [&] {
               context_.errors.check_wait();
               context_.stalls.check_timeout(stall, timeout, delay);
             });
  watchdog_->note_joined();
}

void GpuQueue::require_usable(const Op& op, Gpu where) {
  if (where.device != device_->index()) {
    refuse(op,
           "the buffers are on cuda:{}, and this rank's GPU is cuda:{}; move them, "
           "or make the group with device=\"cuda:{}\"",
           where.device, device_->index(), where.device);
  }
  const bool uneven = op.kind == AllGatherV || op.kind == AllToAllV;
  if ((watchdog_->joined() && !uneven) || !device_->is_capturing(where.stream)) return;
  refuse(op, uneven ? "a graph cannot capture a call whose sizes are found as it runs"
                    : "a graph cannot capture a group's first GPU call; make one before, or make "
                      "the group with device=");
}

void GpuQueue::submit(const GpuWorkPtr& work, const std::function<void()>& start_check,
                      const std::function<void(gpu::Stream)>& launch) {
  const bool on_side_stream = work->on_side_stream;
  watchdog_->add(work);
  try {
    try {
      start_check();
      const bool captured = device_->is_capturing(work->callers);
      if (captured) watchdog_->note_captured();
      // NCCL launches from another thread, where the per-thread stream is a different one.
      const bool use_side_stream = on_side_stream || work->callers == gpu::per_thread_stream();
      gpu::Stream stream = use_side_stream ? side_.get() : work->callers;
      work->reached = device_->mark(work->callers);
      if (use_side_stream) device_->follow(stream, work->reached);
      launch(stream);
      await_backend();
      work->finished = device_->mark(stream);
      if (use_side_stream && !on_side_stream) device_->follow(work->callers, work->finished);
      work->returned = !on_side_stream;
      work->state = captured ? GpuWork::Untracked : GpuWork::Launched;
    } catch (const Error&) {
      watchdog_->fail_for_gpu().raise();
    }
  } catch (...) {
    // Whatever the exception was, this rank is now out of step with the others.
    if (!context_.errors.failed())
      context_.errors.abort("failed in a GPU call: " + Failure::current().message);
    work->state = GpuWork::Untracked;
    watchdog_->await_end();  // The caller may free the buffers next.
    throw;
  }
  if (!context_.errors.failed()) return;
  // The watchdog may have given up just before the call was marked as returned.
  watchdog_->await_end();
  context_.errors.failure().raise();
}

std::shared_ptr<Completion> GpuQueue::collective(const Op& op, Signature signature, Gpu where,
                                                 bool on_side_stream) {
  const auto queue = enter();
  if (op.kind == AllReduce || op.kind == Reduce || op.kind == ReduceScatter) {
    backend_->require(op.kind, {signature.dtype, op.reduce_op});
  }
  const gpu::Device::Scope scope(*device_);
  require_usable(op, where);

  signature.gpu = 1;
  auto work = std::make_shared<GpuWork>(*device_, where.stream, on_side_stream);
  work->signature = signature;
  work->timeout = op.timeout;
  if (op.kind == AllGatherV) work->outgoing.assign(context_.identity().size(), op.input.bytes());
  if (op.kind == AllToAllV) {
    for (const ConstBuffer& part : op.parts) work->outgoing.push_back(part.bytes());
  }
  const bool uneven = !work->outgoing.empty();
  std::vector<Bytes> outputs;
  submit(
      work,
      [&] {
        // This comes before join(), so that a rank that makes a CPU call instead is found out.
        sequencer_.compare(work);
        join(op.timeout);
        if (uneven) outputs = allocate_outputs(op, *work);
      },
      [&](gpu::Stream stream) {
        uneven ? launch_uneven(op, *work, outputs, stream) : launch_even(op, signature, stream);
      });
  return work;
}

void GpuQueue::launch_even(const Op& op, const Signature& signature, gpu::Stream stream) {
  const Identity& group = context_.identity();
  Collective call = Collective::of(op, signature, group.size());
  if (!call.overlaps_badly(group.rank, group.size())) return backend_->launch(call, stream);
  const std::size_t bytes = call.input_bytes(group.size());
  void* const copy = device_->allocate(bytes, stream);
  device_->copy(copy, call.input, bytes, stream);
  call.input = static_cast<const std::byte*>(copy);
  backend_->launch(call, stream);
  await_backend();
  device_->free(copy, stream);
}

std::vector<Bytes> GpuQueue::allocate_outputs(const Op& op, const GpuWork& work) {
  sequencer_.wake_worker();
  spin_until([&] { return work.agreed.load(); }, [this] { context_.errors.check_wait(); });
  std::vector<Bytes> outputs;
  for (const std::uint64_t bytes : work.incoming) {
    void* const room = op.inbox->allocate(static_cast<int>(outputs.size()), bytes);
    outputs.emplace_back(static_cast<std::byte*>(room), bytes);
  }
  return outputs;
}

void GpuQueue::launch_uneven(const Op& op, const GpuWork& work, std::span<const Bytes> outputs,
                             gpu::Stream stream) {
  std::vector<ConstBytes> sends;
  for (const ConstBuffer& part : op.kind == AllToAllV ? op.parts : std::span(&op.input, 1)) {
    sends.emplace_back(static_cast<const std::byte*>(part.data), part.bytes());
  }
  backend_->launch({.kind = op.kind == AllToAllV ? AllToAll : AllGather,
                    .signature = work.signature,
                    .sends = sends.data(),
                    .receives = outputs.data()},
                   stream);
}

std::vector<std::shared_ptr<Completion>> GpuQueue::messages(std::span<const Op> ops, Gpu where,
                                                            bool on_side_stream) {
  check_messages(ops, context_.identity().rank);
  const auto queue = enter();
  const gpu::Device::Scope scope(*device_);
  require_usable(ops.front(), where);

  const auto work = std::make_shared<GpuWork>(*device_, where.stream, on_side_stream);
  work->timeout = ops.front().timeout;
  std::vector<backends::GpuMessage> messages;
  for (const Op& op : ops) {
    work->envelopes.push_back(std::make_shared<Transfer>(op));
    const ConstBuffer data = op.kind == Send ? op.input : ConstBuffer(op.output);
    if (data.count > 0) messages.push_back({op.kind == Send, op.peer, data.data, data.bytes()});
  }
  submit(
      work,
      [&] {
        progress_.post(work->envelopes, true);
        join(work->timeout);
      },
      [&](gpu::Stream stream) { backend_->launch(messages, stream); });

  std::vector<std::shared_ptr<Completion>> gpu_calls;
  gpu_calls.reserve(ops.size());
  for (const Op& op : ops) gpu_calls.push_back(GpuMessageWork::of(work, op));
  return gpu_calls;
}

void GpuQueue::drain(bool unlimited) {
  const auto watching = watchdog();
  if (!watching) return;
  const Deadline deadline = unlimited ? Deadline::never() : Deadline(kExitTimeout);
  for (const GpuWorkPtr& work : watching->in_flight()) {
    if (!work->returned && !(unlimited && work->envelopes.empty())) continue;
    spin_until([&] { return work->done() || context_.errors.failed() || deadline.passed(); },
               [&] {
                 if (unlimited) context_.errors.check_interrupt();
               });
  }
  if (!context_.errors.failed()) watching->expect_close();
}

void GpuQueue::stop() {
  if (const auto watching = watchdog()) watching->await_end();
}

bool GpuQueue::failed_after_return() const {
  const auto watching = watchdog();
  return watching && watching->failed_after_return();
}

std::optional<Failure> GpuQueue::unreported_failure() {
  const auto watching = watchdog();
  ErrorState& errors = context_.errors;
  if (!watching || errors.reported()) return std::nullopt;
  drain(false);
  if (errors.failed()) {
    if (!failed_after_return()) stop();
    return failed_after_return() && errors.mark_reported() ? std::optional(errors.failure())
                                                           : std::nullopt;
  }
  const auto is_unconfirmed = [](const GpuWorkPtr& work) {
    return work->returned && !work->done();
  };
  if (std::ranges::none_of(watching->in_flight(), is_unconfirmed)) return std::nullopt;
  return Failure{Failure::Timeout,
                 fmt::format("the ranks of group \"{}\" had not confirmed it at exit",
                             context_.identity().id)};
}

}  // namespace rankwise::group
