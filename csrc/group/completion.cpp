#include "group/completion.h"

#include "base/log.h"

namespace rankwise::group {
namespace {

/// It takes the callback over, so that its captures are destroyed inside the scope too.
void run_callback(std::function<void()>& callback) {
  const NoInterruptScope no_interrupts;
  try {
    std::exchange(callback, nullptr)();
  } catch (...) {
    log::write(log::Warning, "a Work's callback threw: " + Failure::current().message);
  }
}

}  // namespace

void Completion::finish(std::optional<Failure> failure, int sender) {
  std::unique_lock lock(mutex_);
  failure_ = std::move(failure);
  sender_ = sender;
  done_.store(true, std::memory_order_release);
  auto callbacks = std::move(callbacks_);
  lock.unlock();
  event_count_.notify();
  for (auto& [owner, callback] : callbacks) run_callback(callback);
}

void Completion::add_done_callback(std::function<void()> callback, const void* owner) {
  std::unique_lock lock(mutex_);
  if (!done()) {
    callbacks_.emplace_back(owner, std::move(callback));
    return;
  }
  lock.unlock();
  run_callback(callback);
}

void Completion::remove_done_callbacks(const void* owner) {
  const std::lock_guard lock(mutex_);
  std::erase_if(callbacks_, [&](const auto& entry) { return entry.first == owner; });
}

void Completion::wait(const Deadline& deadline, const std::function<void()>& stalled) {
  // It never spins: the thread that will finish the call may need this core.
  event_count_.wait(
      WaitMode::Yield, [&] { return done() || deadline.passed(); }, stalled, deadline);
}

void refuse_reentrant_call() {
  throw ReentrantCallError(
      "a signal handler or a Work's callback cannot wait for a call, because it may be holding "
      "that call up; start the call without waiting, or set a flag and make it afterwards. "
      "Collectives that overlap need a group for each thread or handler");
}

}  // namespace rankwise::group
