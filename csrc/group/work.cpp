#include "rankwise/work.h"

#include <fmt/format.h>

#include "group/group_impl.h"

namespace rankwise {
namespace {

/// Waits for a call until the deadline. After an exception the call is done, unless it is on a GPU.
void await(group::GroupImpl& owner, group::Completion& call, const Deadline& deadline) {
  if (call.is_message()) return owner.progress->wait(static_cast<group::Transfer&>(call), deadline);
  if (!call.stream()) return owner.sequencer->await(static_cast<group::AsyncCall&>(call), deadline);
  try {
    call.wait(deadline, [&] { owner.context.errors.check_wait(); });
  } catch (...) {
    owner.context.errors.mark_reported();
    throw;
  }
}

/// Runs `wake` whenever one of the calls finishes, for as long as it lives.
class WakeWhenDone {
 public:
  WakeWhenDone(std::vector<group::Completion*> calls, const std::function<void()>& wake)
      : calls_(std::move(calls)) {
    for (group::Completion* call : calls_) call->add_done_callback(wake, this);
  }
  ~WakeWhenDone() {
    for (group::Completion* call : calls_) call->remove_done_callbacks(this);
  }
  WakeWhenDone(const WakeWhenDone&) = delete;
  WakeWhenDone& operator=(const WakeWhenDone&) = delete;

 private:
  std::vector<group::Completion*> calls_;
};

}  // namespace

std::size_t wait_any(std::span<const Work> works, std::optional<Seconds> timeout) {
  if (works.empty()) throw std::invalid_argument("wait_any needs at least one Work");
  const Deadline deadline = timeout ? Deadline(checked_timeout(*timeout)) : Deadline::never();
  const auto first_done = [&] {
    return static_cast<std::size_t>(std::ranges::find_if(works, &Work::done) - works.begin());
  };
  const auto any_is_done = [&] { return first_done() < works.size(); };
  // The program may now use the buffer, so a receive can no longer be put back from there.
  const auto claim_first = [&] {
    const std::size_t index = first_done();
    if (works[index].state_->is_message()) works[index].state_->claim();
    return index;
  };
  if (any_is_done()) return claim_first();
  for (const Work& work : works) work.state_->fork_guard().require_same_process("Work");
  group::require_not_reentrant();

  // A collective is held to the group's timeout wherever it runs, and a message only by a wait. So
  // this thread waits for a message if there is one, and the other calls end that wait early.
  const auto message =
      std::ranges::find_if(works, [](const Work& work) { return work.state_->is_message(); });
  const Work& awaited = message != works.end() ? *message : works.front();
  const auto owner = awaited.group_.lock();
  const bool drives = owner && message != works.end();
  std::vector<group::Completion*> others;
  for (const Work& work : works) {
    const bool wakes_by_itself = drives && work.state_->is_message() && work.group_.lock() == owner;
    if (!wakes_by_itself) others.push_back(work.state_.get());
  }
  if (drives) {
    const WakeWhenDone wake(std::move(others), [owner] { owner->progress->wake(); });
    try {
      owner->progress->wait(static_cast<group::Transfer&>(*awaited.state_), deadline, any_is_done);
    } catch (...) {
      owner->context.errors.mark_reported();
      throw;
    }
  } else {
    const auto finished = std::make_shared<EventCount>();
    const WakeWhenDone wake(std::move(others), [finished] { finished->notify(); });
    std::optional<group::StallDetector::Blocked> blocked;
    if (owner) blocked.emplace(owner->context.stalls);
    const auto check_interrupt = [&] {
      if (owner) owner->context.errors.check_interrupt();
    };
    finished->wait(
        WaitMode::Yield, [&] { return any_is_done() || deadline.passed(); }, check_interrupt,
        deadline);
  }
  if (any_is_done()) return claim_first();
  throw TimeoutError(fmt::format("none of the {} calls has finished within {:g} s; all still run",
                                 works.size(), deadline.timeout().count()));
}

int Work::wait(std::optional<Seconds> timeout) const {
  return wait_on(state_->stream().value_or(nullptr), timeout);
}

int Work::wait_on(void* stream, std::optional<Seconds> timeout) const {
  const Deadline deadline = timeout ? Deadline(checked_timeout(*timeout)) : Deadline::never();
  const bool on_gpu = state_->stream().has_value();
  if (on_gpu || !state_->done()) state_->fork_guard().require_same_process("Work");
  if (!state_->done()) {
    const auto owner = group_.lock();
    if (owner && on_gpu && !timeout) {
      const auto can_go_on = [&] {
        return state_->is_launched() || owner->context.errors.failed();
      };
      spin_until(can_go_on, [&] { owner->context.errors.check_interrupt(); });
      owner->context.errors.report_if_failed();
      state_->claim();
      const int sender = state_->precede(stream);
      // The watchdog may have given up just before the call was marked as returned.
      owner->context.errors.report_if_failed();
      return sender;
    }
    group::require_not_reentrant();
    owner ? await(*owner, *state_, deadline) : state_->wait(deadline, [] {});
    if (!state_->done()) {
      throw TimeoutError(fmt::format("the call has not finished within {:g} s; it is still running",
                                     deadline.timeout().count()));
    }
  }
  if (!state_->claim() && !on_gpu) {
    throw AbortedError("the receive was cancelled, and its message is left for the next receive");
  }
  if (const std::optional<Failure>& failure = state_->failure()) {
    const auto owner = state_->fork_guard().forked() ? nullptr : group_.lock();
    owner ? owner->context.errors.report(*failure) : failure->raise();
  }
  return state_->precede(stream);
}

bool Work::done() const { return state_->done(); }

void Work::peek() const {
  if (state_->done() && state_->failure()) state_->failure()->raise();
}

bool Work::cancel() const {
  state_->fork_guard().require_same_process("Work");
  const auto owner = group_.lock();
  const auto transfer =
      state_->is_message() ? std::static_pointer_cast<group::Transfer>(state_) : nullptr;
  if (!owner || (transfer ? transfer->sends() : !state_->receives_on_gpu())) return false;
  group::require_not_reentrant();
  if (!state_->cancel()) return false;
  if (transfer) {
    owner->progress->cancel(transfer);
  } else {
    owner->context.errors.abort("cancelled a receive on a GPU, which NCCL cannot withdraw");
  }
  return true;
}

void Work::add_done_callback(std::function<void()> callback) const {
  state_->fork_guard().require_same_process("Work");
  state_->add_done_callback(std::move(callback));
}

}  // namespace rankwise
