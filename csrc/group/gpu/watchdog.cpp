#include "group/gpu/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "group/error_messages.h"

namespace rankwise::group {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

/// The pause between two polls grows from this while nothing happens.
constexpr Clock::duration kShortestPause = 100us;
constexpr Clock::duration kLongestBusyPause = 5ms;

/// The backend reports a peer's death without naming the peer. The coordinator names it within this
/// time.
constexpr Seconds kGracePeriod{0.5};

/// If the store is lost, the peers find that out for themselves within about this time.
constexpr Clock::duration kHeadStart = 50ms;

/// After a longer gap between two polls, the process may have been stopped and have missed events.
constexpr Clock::duration kLongestGap = 400ms;

constexpr Seconds kTimeToEnd{5};

constexpr Clock::duration kTimeToQuery = 20ms;
constexpr std::size_t kMostPerQuery = 256;

bool is_agreed(const GpuWork& work) {
  if (work.envelopes.empty()) return work.agreed;
  return std::ranges::all_of(work.envelopes, [](const TransferPtr& envelope) {
    return envelope->done() && !envelope->failure();
  });
}

/// Waits until the GPU has let go of the buffers of a call that was dropped.
void await_release(const GpuWork& work) try {
  const gpu::Device::Scope scope(work.device);
  const NoInterruptScope uninterrupted;
  poll_until(Deadline::never(), [&] {
    const GpuWork::State state = work.state;
    return state == GpuWork::Launched ? work.device.passed(work.finished)
                                      : state != GpuWork::Launching;
  });
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed runs nothing.
}

}  // namespace

std::shared_ptr<Watchdog> Watchdog::start(GroupContext& context, gpu::Device& device,
                                          std::shared_ptr<backends::GpuBackend> backend) {
  auto watchdog = std::make_shared<Watchdog>(context, device, std::move(backend));
  start_thread("rankwise-gpu", [watchdog] { watchdog->run(); }).detach();
  return watchdog;
}

template <class Change>
void Watchdog::announce(Change change) {
  const std::lock_guard lock(mutex_);
  change();
  changed_.notify_all();
}

void Watchdog::add(GpuWorkPtr work) {
  const std::lock_guard lock(mutex_);
  context_.errors.require_healthy();
  in_flight_.push_back(std::move(work));
  // While calls keep coming the thread polls often enough, so the caller makes no system call.
  if (std::exchange(idle_, false)) changed_.notify_all();
}

std::deque<GpuWorkPtr> Watchdog::in_flight() const {
  const std::lock_guard lock(mutex_);
  return in_flight_;
}

void Watchdog::await_end() {
  std::unique_lock lock(mutex_);
  changed_.notify_all();
  changed_.wait(lock, [this] { return given_up_; });
  changed_.wait_for(lock, kTimeToEnd, [this] { return running_ == 0; });
}

const Failure& Watchdog::fail_for_gpu() {
  const std::string problem = Failure::current().message;
  const NoInterruptScope uninterrupted;
  const auto explained = [this] {
    for (const GpuWorkPtr& work : in_flight()) check_envelopes(*work);
    return context_.errors.failed();
  };
  if (poll_until(Deadline(kGracePeriod), explained)) return context_.errors.failure();
  const Identity& group = context_.identity();
  return context_.errors.fail(
      {Failure::Other,
       fmt::format("{} failed on cuda:{} in group \"{}\": {}", context_.client.own_name(),
                   device_.index(), group.id, problem),
       context_.identity().to_global({group.rank})});
}

void Watchdog::check_envelopes(const GpuWork& work) {
  for (const TransferPtr& envelope : work.envelopes) {
    if (envelope->done() && envelope->failure()) context_.errors.fail_locally(*envelope->failure());
  }
}

void Watchdog::run() {
  // The abort needs the GPU to be current, and by then making it so could block.
  std::unique_ptr<gpu::Device::Scope> scope;
  try {
    scope = std::make_unique<gpu::Device::Scope>(device_);
  } catch (const Error&) {
    fail_for_gpu();
  }
  for (Clock::duration pause = kShortestPause; !context_.errors.failed();) {
    try {
      pause = advance() ? kShortestPause : std::min<Clock::duration>(pause * 5 / 4, kWaitSlice);
    } catch (const std::exception&) {
      fail_for_gpu();
    }
    std::unique_lock lock(mutex_);
    if (!in_flight_.empty()) pause = std::min(pause, kLongestBusyPause);
    const bool is_idle = idle_ = in_flight_.empty() && pause > kLongestBusyPause / 5;
    changed_.wait_for(lock, pause, [&] { return context_.errors.failed() || is_idle != idle_; });
    if (is_idle != idle_) pause = kShortestPause;
  }
  const Failure failure = context_.errors.failure();
  end(give_up(), failure);
}

Watchdog::Progress Watchdog::query_events(gpu::Device& device, std::span<const GpuWorkPtr> calls) {
  const auto has_passed = [&](const GpuWorkPtr& work) { return device.passed(work->finished); };
  auto next = calls.begin();
  while (next != calls.end() && (*next)->is_launched()) {
    if ((*next)->state == GpuWork::Untracked) {
      ++next;
      continue;
    }
    // The calls on one stream finish in order. Each query competes with the launches for a lock.
    const auto end = std::find_if(next, calls.end(), [&first = **next](const GpuWorkPtr& work) {
      return work->state != GpuWork::Launched || work->callers != first.callers ||
             work->on_side_stream != first.on_side_stream;
    });
    next = std::partition_point(next, end, has_passed);
    if (next != end) {
      return {static_cast<std::size_t>(next - calls.begin()), device.passed((*next)->reached)};
    }
  }
  return {static_cast<std::size_t>(next - calls.begin())};
}

Watchdog::Progress Watchdog::poll_gpu() {
  if (!query_.valid()) {
    std::unique_lock lock(mutex_);
    const auto count = static_cast<std::ptrdiff_t>(std::min(in_flight_.size(), kMostPerQuery));
    const std::vector calls(in_flight_.begin(), in_flight_.begin() + count);
    lock.unlock();
    if (calls.empty()) return {};
    query_ = query_thread_.submit([&gpu = device_, calls] { return query_events(gpu, calls); });
  }
  return query_.wait_for(kTimeToQuery) == std::future_status::ready ? query_.get() : Progress{};
}

bool Watchdog::advance() {
  const auto at = [this](std::size_t place) {
    const std::lock_guard lock(mutex_);
    return place < in_flight_.size() ? in_flight_[place] : nullptr;
  };
  const Progress progress = poll_gpu();
  std::size_t ended = 0;
  GpuWorkPtr oldest;
  while ((oldest = at(ended)) && ended < progress.finished && is_agreed(*oldest)) ++ended;

  // An error also lets a kernel finish, so errors are checked after the events.
  backend_->check();
  if (Clock::now() - last_poll_ > kLongestGap) {
    if (const auto coordinator = context_.client.coordinator()) coordinator->synchronize();
  }
  last_poll_ = Clock::now();
  if (context_.errors.failed()) return false;
  for (std::size_t i = 0; i < ended; ++i) {
    const GpuWorkPtr work = at(0);
    if (work->envelopes.empty()) context_.stalls.reached_on_gpu(work->signature);
    context_.recorder.end(work->number, CallRecord::Done);
    work->finish(std::nullopt);
    const std::lock_guard lock(mutex_);
    in_flight_.pop_front();
    stall_ = {};
  }
  if (!oldest) return ended > 0;

  if (oldest->state == GpuWork::Failed && !oldest->launch_error.empty()) {
    throw Error(oldest->launch_error);
  }
  check_envelopes(*oldest);
  context_.errors.require_healthy();
  // Until the ranks agree about a collective, its signature check enforces the timeout.
  if (oldest->agreed && (ended < progress.finished || progress.has_reached_next)) {
    context_.stalls.reached_on_gpu(oldest->signature);
  }
  if (joined_ && (oldest->agreed || !oldest->envelopes.empty())) {
    context_.stalls.check_timeout(stall_, oldest->timeout, [&] { return report_delay(*oldest); });
  }
  return ended > 0;
}

Failure Watchdog::report_delay(const GpuWork& work) const {
  if (work.envelopes.empty()) {
    const std::vector<int> behind = context_.stalls.behind_on_gpu(work.signature);
    const std::string whom =
        behind.empty()
            ? "for NCCL, although every GPU has reached it. NCCL_DEBUG=INFO may say why."
            : fmt::format("for {}, whose GPU has not reached it.", context_.client.name(behind));
    return {Failure::Timeout, fmt::format("{} {}", numbered(work.signature), whom),
            context_.identity().to_global(behind)};
  }
  std::vector<TransferPtr> open = work.envelopes;
  if (!is_agreed(work)) std::erase_if(open, [](const auto& each) { return each->done(); });
  if (open.empty()) open = work.envelopes;
  std::set<int> distinct;
  for (const TransferPtr& envelope : open) distinct.insert(envelope->op.peer);
  const std::vector<int> peers(distinct.begin(), distinct.end());
  return {Failure::Timeout,
          fmt::format("{} for {}. A GPU makes a group's calls one after another, so messages that "
                      "cross must be in one batch_p2p.",
                      describe(*open.front()), context_.client.name(peers)),
          context_.identity().to_global(peers)};
}

std::deque<GpuWorkPtr> Watchdog::give_up() {
  std::unique_lock lock(mutex_);
  std::deque<GpuWorkPtr> dropped = std::exchange(in_flight_, {});
  lock.unlock();
  const bool spoils_replays = captured_ && !orderly_;
  if (!dropped.empty() || spoils_replays) context_.errors.escalate("dropped its GPU calls");
  for (const GpuWorkPtr& work : dropped) context_.recorder.end(work->number, CallRecord::Failed);
  // The program may also use the output of a call that it never waits for, once done() is true.
  failed_after_return_ = !orderly_ && !dropped.empty();
  if (spoils_replays ||
      std::ranges::any_of(dropped, [](const auto& work) { return work->returned.load(); })) {
    failed_after_return_ = true;
    log::write(log::Warning,
               "a GPU call failed after it had returned, and its output is undefined: " +
                   context_.errors.failure().message);
  }
  announce([this] { given_up_ = true; });
  return dropped;
}

/// An abort lets the peers' kernels finish with undefined outputs and no error, so the peers must
/// learn of the failure first. If the coordinator stays silent, the heartbeats declare it lost.
void Watchdog::await_peer_notification() {
  const auto soonest = Clock::now() + kHeadStart;
  for (bool delivered = false; !delivered;) {
    const auto coordinator = coordinator_.lock();
    delivered = !coordinator || coordinator->await_delivery();
  }
  std::this_thread::sleep_until(soonest);
}

void Watchdog::end(const std::deque<GpuWorkPtr>& dropped, const Failure& failure) {
  const bool orderly = orderly_ && dropped.empty();
  if (!orderly) await_peer_notification();
  // The calls get a thread of their own, because ending the backend can block for longer than they
  // take.
  start_thread("rankwise-end", [self = shared_from_this(), dropped, failure] {
    for (const GpuWorkPtr& work : dropped) {
      await_release(*work);
      work->finish(failure);
    }
    self->announce([&] { --self->running_; });
  }).detach();
  backend_->end(orderly);
  announce([this] { --running_; });
}

}  // namespace rankwise::group
