#include "rpc/call.h"

#include "base/deadline.h"

namespace rankwise {

void rpc::CallState::finish(Outcome result) {
  std::unique_lock lock(mutex);
  if (outcome) return;
  outcome = std::move(result);
  const auto waiting = std::exchange(callback, nullptr);
  lock.unlock();
  finished.notify_all();
  if (waiting) waiting();
}

namespace detail {

bool Call::wait(std::optional<Seconds> timeout) const {
  state_->fork_guard.require_same_process("call");
  const Deadline deadline = timeout ? Deadline(checked_timeout(*timeout)) : Deadline::never();
  std::unique_lock lock(state_->mutex);
  return wait_on(state_->finished, lock, deadline, [this] { return state_->outcome.has_value(); });
}

bool Call::succeeded() const {
  const std::lock_guard lock(state_->mutex);
  const auto* reply = state_->outcome ? std::get_if<Reply>(&*state_->outcome) : nullptr;
  return reply != nullptr && !reply->raised;
}

Reply Call::take() const {
  const std::lock_guard lock(state_->mutex);
  auto& outcome = state_->outcome;
  if (!outcome) throw Error("the call has not finished");
  if (const auto* failure = std::get_if<Failure>(&*outcome)) failure->raise();
  auto& reply = std::get<Reply>(*outcome);
  return {reply.raised, std::move(reply.parts)};
}

void Call::when_done(std::function<void()> callback) const {
  std::unique_lock lock(state_->mutex);
  if (!state_->outcome) {
    state_->callback = std::move(callback);
    return;
  }
  lock.unlock();
  callback();
}

}  // namespace detail
}  // namespace rankwise
