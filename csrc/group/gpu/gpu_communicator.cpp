#include "group/gpu/gpu_communicator.h"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::group {
namespace {

/// Whether a part could arrive over one that is still to be sent.
bool overwrites_a_send(const GpuWork& work, int rank) {
  const ConstBytes own = work.sends[work.sends.size() == 1 ? 0 : rank];
  return std::ranges::any_of(work.receives, [&](const Bytes& part) {
    if (&part == &work.receives[rank] && part.data() == own.data()) return false;
    return std::ranges::any_of(work.sends,
                               [&](ConstBytes sent) { return backends::overlap(sent, part); });
  });
}

}  // namespace

std::shared_ptr<GpuOrigin> GpuCommunicator::join(const std::vector<int>& members,
                                                 backends::GpuJoin how, bool connect_pairs,
                                                 Seconds timeout) {
  members_ = members;
  how.rank = rank_ = std::ranges::find(members, context_.identity().rank) - members.begin();
  how.size = members.size();
  auto joined = launch_thread_.submit([this, self = shared_from_this(), how, connect_pairs] {
    side_ = device_.make_stream();
    auto idle = backend_->join(how);
    if (connect_pairs) connect_all_pairs();
    return idle ? std::make_shared<GpuOrigin>(device_, std::move(idle)) : nullptr;
  });
  Stall stall;
  const auto delay = [] {
    return Failure{Failure::Timeout,
                   "the set-up of NCCL, which all ranks have begun. NCCL_DEBUG=INFO may say why."};
  };
  spin_until([&] { return is_ready(joined); },
             [&] {
               context_.errors.check_wait();
               context_.stalls.check_timeout(stall, timeout, delay);
             });
  auto origin = joined.get();
  watchdog_->note_joined();
  return origin;
}

void GpuCommunicator::connect_all_pairs() {
  const int size = members_.size();
  auto* const bytes = static_cast<std::byte*>(device_.allocate(size + 1, side_.get()));
  std::vector<backends::GpuMessage> messages;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank_) continue;
    messages.push_back({true, peer, bytes + size, 1});
    messages.push_back({false, peer, bytes + peer, 1});
  }
  backend_->launch(messages, side_.get());
  device_.free(bytes, side_.get());
  device_.synchronize(side_.get());
}

void GpuCommunicator::fail(GpuWork& work) {
  if (!work.is_with_launch_thread && !work.is_launched()) work.state = GpuWork::Failed;
  try {
    try {
      throw;
    } catch (const Error&) {
      watchdog_->fail_for_gpu().raise();
    }
  } catch (...) {
    // Whatever the exception was, this rank is now out of step with the others.
    if (!context_.errors.failed())
      context_.errors.abort("failed in a GPU call: " + Failure::current().message);
    watchdog_->await_end();  // The caller may free the buffers next.
    throw;
  }
}

void GpuCommunicator::raise_failure() {
  // The watchdog may have given up just before the call was marked as returned.
  watchdog_->await_end();
  context_.errors.failure().raise();
}

template <class Launch>
void GpuCommunicator::between_events(GpuWork& work, Launch launch) {
  // On the launch thread, the per-thread stream would be a different one.
  const bool use_side_stream = work.on_side_stream || work.callers == gpu::per_thread_stream();
  gpu::Stream stream = use_side_stream ? side_.get() : work.callers;
  if (use_side_stream) device_.follow(stream, work.reached);
  launch(stream);
  work.finished = device_.mark(stream);
  work.state = work.captured ? GpuWork::Untracked : GpuWork::Launched;
}

void GpuCommunicator::launch_now(GpuWork& work, Collective call) {
  between_events(work, [&](gpu::Stream stream) {
    std::vector<void*> copies;
    const auto copy_of = [&](const std::byte* input, std::size_t bytes) {
      if (bytes == 0) return input;
      device_.copy(copies.emplace_back(device_.allocate(bytes, stream)), input, bytes, stream);
      return static_cast<const std::byte*>(copies.back());
    };
    if (call.sends != nullptr && overwrites_a_send(work, rank_)) {
      for (ConstBytes& part : work.sends) part = {copy_of(part.data(), part.size()), part.size()};
    } else if (call.overlaps_badly(rank_, members_.size())) {
      call.input = copy_of(call.input, call.input_bytes(members_.size()));
    }
    backend_->launch(call, stream);
    for (void* copy : copies) device_.free(copy, stream);
  });
}

void GpuCommunicator::launch(const GpuWorkPtr& work, const Collective& call) {
  if (work->captured) watchdog_->note_captured();
  work->reached = device_.mark(work->callers);
  if (last_launch_.valid() && is_ready(last_launch_)) last_launch_.get();
  const bool is_behind = last_launch_.valid();
  if (!is_behind && backend_->is_connected(call)) {
    launch_now(*work, call);
    return work->return_to_caller();
  }

  last_launch_ = launch_thread_.submit([self = shared_from_this(), work, call] {
    try {
      self->launch_now(*work, call);
    } catch (const std::exception& error) {
      work->launch_error = error.what();
      work->state = GpuWork::Failed;
      throw;
    }
  });
  work->is_with_launch_thread = true;
  const bool may_return = work->on_side_stream && !work->captured;
  const Deadline patience =
      may_return ? Deadline(is_behind ? Seconds{0} : kAsyncPatience) : Deadline::never();
  spin_until([&] { return is_ready(last_launch_) || patience.passed(); },
             [this] { context_.errors.check_wait(); });
  if (is_ready(last_launch_)) last_launch_.get();
  work->return_to_caller();
}

void GpuCommunicator::launch(const GpuWorkPtr& work, std::vector<backends::GpuMessage> messages) {
  for (backends::GpuMessage& message : messages) {
    const auto member = std::ranges::lower_bound(members_, message.peer);
    if (member == members_.end() || *member != message.peer) {
      throw Error(fmt::format("{} had no GPU, or had left, when the first message was sent",
                              context_.client.name({message.peer})));
    }
    message.peer = member - members_.begin();
  }
  if (work->captured) watchdog_->note_captured();
  work->reached = device_.mark(work->callers);
  between_events(*work, [&](gpu::Stream stream) { backend_->launch(messages, stream); });
  work->return_to_caller();
}

}  // namespace rankwise::group
