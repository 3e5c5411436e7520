#include "group/gpu/gpu_queue.h"

#include <fmt/format.h>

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

std::function<void()> exit_check_of(const std::weak_ptr<void>& owner, GpuQueue* queue) {
  return [owner, queue] { check_at_exit(std::shared_ptr<GpuQueue>(owner.lock(), queue)); };
}

bool is_uneven(const Op& op) { return op.kind == AllGatherV || op.kind == AllToAllV; }

/// Notes what the ranks exchange to check an uneven call.
void note_parts(const Op& op, GpuWork& work, int size) {
  for (const ConstBuffer& part : op.kind == AllToAllV ? op.parts : std::span(&op.input, 1)) {
    work.sends.emplace_back(static_cast<const std::byte*>(part.data), part.bytes());
  }
  for (int rank = 0; rank < size; ++rank) {
    work.outgoing.push_back(work.sends[op.kind == AllToAllV ? rank : 0].size());
    if (const auto bytes = op.inbox->expected_bytes(rank)) work.expected.push_back(*bytes);
  }
  if (std::ssize(work.expected) != size) work.expected.clear();
}

}  // namespace

GpuQueue::GpuQueue(const std::weak_ptr<void>& owner, JobContext& job, GroupContext& context,
                   Sequencer& sequencer, ProgressEngine& progress)
    : context_(context),
      sequencer_(sequencer),
      progress_(progress),
      collectives_{{GpuConnector::Collectives, job, context, exit_check_of(owner, this)}},
      messages_{{GpuConnector::Messages, job, context, exit_check_of(owner, this)}} {}

std::optional<int> GpuQueue::device() const {
  for (const Route* route : {&collectives_, &messages_}) {
    if (const GpuCommunicator* loaded = route->connector.loaded()) return loaded->device().index();
  }
  return std::nullopt;
}

std::vector<Watchdog*> GpuQueue::watchdogs() const {
  std::vector<Watchdog*> found;
  for (const Route* route : {&collectives_, &messages_}) {
    if (const auto* loaded = route->connector.loaded()) found.push_back(&loaded->watchdog());
  }
  return found;
}

std::unique_lock<std::mutex> GpuQueue::enter(Route& route) {
  std::unique_lock lock(route.mutex, std::defer_lock);
  spin_until([&] { return lock.try_lock(); }, [this] { context_.errors.check_wait(); });
  context_.errors.require_healthy();
  return lock;
}

bool GpuQueue::connect(GpuAncestry ancestry) {
  const auto lock = enter(collectives_);
  collectives_.connector.descend_from(std::move(ancestry));
  return collectives_.is_direct.emplace(collectives_.connector.connect({}, Deadline::never()));
}

GpuWorkPtr GpuQueue::make_work(const Route& route, const Op& op, Gpu where, bool on_side_stream) {
  gpu::Device& device = route.connector.loaded()->device();
  if (where.device != device.index()) {
    refuse(op,
           "the buffers are on cuda:{0}, and this rank's GPU is cuda:{1}; move them, or make the "
           "group with device=\"cuda:{0}\", which is device_id in torch.distributed",
           where.device, device.index());
  }
  const bool captured = device.is_capturing(where.stream);
  if (captured && !route.is_direct) {
    refuse(op, is_message(op.kind)
                   ? "a graph cannot capture a group's first GPU message; send one before"
                   : "a graph cannot capture a group's first GPU call; make one before, or make "
                     "the group with device=");
  }
  auto work = std::make_shared<GpuWork>(device, where.stream, on_side_stream, captured);
  work->timeout = op.timeout;
  if (is_uneven(op)) note_parts(op, *work, context_.identity().size());
  if (captured && is_uneven(op) && work->expected.empty()) {
    refuse(op, "a graph cannot capture a call whose sizes are found as it runs");
  }
  return work;
}

std::shared_ptr<Completion> GpuQueue::collective(const Op& op, Signature signature, Gpu where,
                                                 bool on_side_stream) {
  const auto lock = enter(collectives_);
  std::optional<bool>& is_direct = collectives_.is_direct;
  if (is_direct == false) return nullptr;
  GpuCommunicator& communicator = collectives_.connector.communicator();
  if (op.kind == AllReduce || op.kind == Reduce || op.kind == ReduceScatter) {
    communicator.backend().require(op.kind, {signature.dtype, op.reduce_op});
  }
  const gpu::Device::Scope scope(communicator.device());
  const GpuWorkPtr work = make_work(collectives_, op, where, on_side_stream);
  signature.gpu = 1;
  work->signature = signature;
  Collective call = Collective::of(op, work->signature, context_.identity().size());

  communicator.submit(work, [&] {
    // This comes before the set-up, so that a rank that makes a CPU call instead is found out.
    sequencer_.compare(work);
    if (!is_direct) {
      const Deadline patience =
          on_side_stream ? Deadline(GpuCommunicator::kAsyncPatience) : Deadline::never();
      is_direct = collectives_.connector.connect(op.timeout, patience);
    }
    if (!*is_direct) return work->state.store(GpuWork::Untracked);
    if (is_uneven(op)) {
      allocate_outputs(op, *work);
      call.kind = op.kind == AllToAllV ? AllToAll : AllGather;
      call.bytes = 0;
      call.sends = work->sends.data();
      call.receives = work->receives.data();
    }
    communicator.launch(work, call);
  });
  return *is_direct ? work : nullptr;
}

void GpuQueue::allocate_outputs(const Op& op, GpuWork& work) {
  if (work.expected.empty()) {
    sequencer_.wake_worker();
    spin_until([&] { return work.agreed.load(); }, [this] { context_.errors.check_wait(); });
  }
  for (const std::uint64_t bytes : work.expected.empty() ? work.incoming : work.expected) {
    void* const room = op.inbox->allocate(static_cast<int>(work.receives.size()), bytes);
    work.receives.emplace_back(static_cast<std::byte*>(room), bytes);
  }
}

std::vector<std::shared_ptr<Completion>> GpuQueue::messages(std::span<const Op> ops, Gpu where,
                                                            bool on_side_stream) {
  const auto lock = enter(messages_);
  std::optional<bool>& is_direct = messages_.is_direct;
  if (is_direct == false) return {};
  check_messages(ops, context_.identity().rank);
  GpuCommunicator& communicator = messages_.connector.communicator();
  const gpu::Device::Scope scope(communicator.device());
  const GpuWorkPtr work = make_work(messages_, ops.front(), where, on_side_stream);
  if (!is_direct) is_direct = messages_.connector.connect(work->timeout, Deadline::never());
  if (!*is_direct) return {};

  std::vector<backends::GpuMessage> messages;
  for (const Op& op : ops) {
    work->envelopes.push_back(std::make_shared<Transfer>(op));
    const ConstBuffer data = op.kind == Send ? op.input : ConstBuffer(op.output);
    if (data.count > 0) messages.push_back({op.kind == Send, op.peer, data.data, data.bytes()});
  }
  communicator.submit(work, [&] {
    progress_.post(work->envelopes, true);
    communicator.launch(work, std::move(messages));
  });

  std::vector<std::shared_ptr<Completion>> gpu_calls;
  gpu_calls.reserve(ops.size());
  for (const Op& op : ops) gpu_calls.push_back(GpuMessageWork::of(work, op));
  return gpu_calls;
}

void GpuQueue::drain(bool unlimited) {
  const Deadline deadline = unlimited ? Deadline::never() : Deadline(kExitTimeout);
  for (const Watchdog* watchdog : watchdogs()) {
    for (const GpuWorkPtr& work : watchdog->in_flight()) {
      if (!work->returned && !(unlimited && work->envelopes.empty())) continue;
      spin_until([&] { return work->done() || context_.errors.failed() || deadline.passed(); },
                 [&] {
                   if (unlimited) context_.errors.check_interrupt();
                 });
    }
  }
  if (context_.errors.failed()) return;
  for (Watchdog* watchdog : watchdogs()) watchdog->expect_close();
}

void GpuQueue::finish_set_up() {
  collectives_.connector.finish();
  messages_.connector.finish();
}

void GpuQueue::stop() {
  collectives_.connector.stop();
  messages_.connector.stop();
}

bool GpuQueue::failed_after_return() const {
  return std::ranges::any_of(watchdogs(), &Watchdog::failed_after_return);
}

std::optional<Failure> GpuQueue::unreported_failure() {
  ErrorState& errors = context_.errors;
  if (watchdogs().empty() || errors.reported()) return std::nullopt;
  drain(false);
  if (errors.failed()) {
    if (!failed_after_return()) stop();
    return failed_after_return() && errors.mark_reported() ? std::optional(errors.failure())
                                                           : std::nullopt;
  }
  const auto has_unconfirmed_call = [](const Watchdog* watchdog) {
    return std::ranges::any_of(watchdog->in_flight(),
                               [](const auto& work) { return work->returned && !work->done(); });
  };
  if (std::ranges::none_of(watchdogs(), has_unconfirmed_call)) return std::nullopt;
  return Failure{Failure::Timeout,
                 fmt::format("the ranks of group \"{}\" had not confirmed it at exit",
                             context_.identity().id)};
}

}  // namespace rankwise::group
