#include "group/sequencer.h"

#include <fmt/format.h>

#include <utility>

#include "group/composite_collectives.h"

namespace rankwise::group {

Sequencer::~Sequencer() { stop(); }

void Sequencer::check_overlap(std::uint64_t ticket, std::uint64_t end, std::uint64_t awaited) {
  const std::uint64_t serving = serving_;
  const auto ahead = [&](std::uint64_t of) { return static_cast<std::int64_t>(of - serving); };
  const bool overlaps = ahead(ticket) >= 0 && (std::cmp_greater_equal(ahead(end), kBlocking) ||
                                               (awaited != kNoTicket && ahead(awaited) >= 0));
  const Identity& group = context_.identity();
  if (!overlaps || group.size() == 1 || context_.errors.failed()) return;
  context_.errors.fail(
      {Failure::Mismatch,
       fmt::format("two threads of {} made collectives on group \"{}\" at the same time, so "
                   "their calls could pair with the wrong ones on other ranks.\n"
                   "Use a group for each thread, from split() or new_group().",
                   context_.client.name({group.rank}), group.id),
       {group.global_rank()}});
}

/// Threads that begin together may each finish a short call before the next has made its own, in a
/// different order on each rank. So the first few calls from another thread give the rest time to
/// show up.
void Sequencer::watch_for_overlap() {
  constexpr Seconds kWatchTime{0.02};
  last_caller_ = std::this_thread::get_id();
  context_.note_caller();
  if (watches_left_ == 0 || context_.identity().size() == 1) return;
  --watches_left_;
  const NoInterruptScope uninterrupted;
  poll_until(Deadline(kWatchTime), [this] { return context_.errors.failed(); });
}

void Sequencer::wait_for_turn(Ticket ticket) {
  if (ticket.count == kBlocking) check_overlap(ticket.first, ticket.first, awaited_);
  std::optional<StallDetector::Blocked> blocked;
  if (!context_.stalls.is_worker()) blocked.emplace(context_.stalls);
  // This needs no deadline, because each call ahead has its own.
  const auto ready = [&] { return is_serving(ticket); };
  wake_worker();
  try {
    turns_.wait(WaitMode::Yield, ready, [this] { context_.errors.check_interrupt(); });
  } catch (...) {
    // The group has failed, so the calls ahead end soon. Those behind still need the turn passed.
    turns_.wait(WaitMode::Yield, ready, [] {});
    pass(ticket);
    throw;
  }
}

void Sequencer::run_if_waiting(AsyncCall& call) {
  std::unique_lock lock(mutex_);
  if (tasks_.empty() || tasks_.front().ticket != call.ticket) return;
  tasks_.pop_front();
  lock.unlock();
  const auto finish = [&](std::optional<Failure> failure) {
    call.finish(std::move(failure));
    --unfinished_;
  };
  try {
    execute_started(call);
  } catch (const std::exception&) {
    return finish(context_.errors.abort("could not make a call: " + Failure::current().message));
  } catch (...) {
    finish(context_.errors.abort("was interrupted"));
    throw;
  }
  finish(std::nullopt);
}

void Sequencer::await(AsyncCall& call, const Deadline& deadline) {
  const bool is_own = call.starter == std::this_thread::get_id();
  if (is_own) {
    const std::uint64_t other = awaited_.exchange(call.ticket);
    check_overlap(call.ticket, next_, other);
  }
  const StallDetector::Blocked blocked(context_.stalls);
  try {
    if (deadline.timeout() == Seconds::max()) run_if_waiting(call);
    call.wait(deadline, [this] { context_.errors.check_interrupt(); });
  } catch (...) {
    call.wait(Deadline::never(), [] {});  // The caller may free the buffers after the throw.
    throw;
  }
  std::uint64_t mine = call.ticket;
  if (is_own) awaited_.compare_exchange_strong(mine, kNoTicket);
}

void Sequencer::skip(Ticket ticket, std::string_view reason) {
  const Turn turn(*this, ticket);
  if (context_.errors.failed()) return;
  const auto sequence = static_cast<std::uint32_t>(++calls_);
  context_.recorder.begin(calls_, {.dtype = {}, .sequence = sequence, .kind = Signature::kRefused},
                          ticks());
  context_.recorder.end(calls_, CallRecord::Failed, ticks());
  context_.mismatches.publish_refusal(sequence, reason);
}

void Sequencer::refuse(std::string reason) {
  std::uint64_t ticket = serving_;
  if (next_.compare_exchange_strong(ticket, ticket + 1)) return skip({ticket}, reason);
  try {
    push(std::move(reason));
  } catch (const std::exception&) {
    context_.errors.abort("could not refuse a call: " + Failure::current().message);
  }
}

std::uint64_t Sequencer::execute(Ticket ticket, const Op& op, Signature& signature) {
  if (ticket.count == kBlocking && last_caller_ != std::this_thread::get_id()) [[unlikely]] {
    watch_for_overlap();
  }
  context_.errors.require_healthy();
  signature.sequence = static_cast<std::uint32_t>(++calls_);
  running_ = &signature;
  context_.collective_timeout = op.timeout;
  constexpr std::size_t kSmall = 8192;
  const bool hooked = timestamp_hook_ != nullptr && op.input.bytes() <= kSmall &&
                      op.output.bytes() <= kSmall && op.staging == nullptr && !last_on_gpu_;
  hooked ? timestamp_hook_->arm(*this) : began(ticks());
  try {
    if (last_on_gpu_ && op.kind == OpKind::Barrier) await_gpu();
    const Identity& group = context_.identity();
    const auto call = Collective::of(op, signature, group.size());
    if (is_composite(op, signature) || call.overlaps_badly(group.rank, group.size())) [[unlikely]] {
      run_composite(op, signature, backend_, context_);
    } else {
      backend_.run(call);
    }
  } catch (...) {
    if (hooked) timestamp_hook_->stop();
    context_.recorder.end(calls_, CallRecord::Failed, ticks());
    // Whatever the exception was, this rank is now out of step with the others.
    if (!context_.errors.failed()) {
      context_.errors.abort(
          fmt::format("failed in {}: {}", signature.describe(), Failure::current().message));
    }
    throw;
  }
  context_.recorder.end(calls_, CallRecord::Done, hooked ? timestamp_hook_->stop() : ticks());
  return calls_;
}

void Sequencer::execute_started(AsyncCall& call) {
  const Turn turn(*this, {call.ticket});
  context_.note_origin(call.origin);
  execute({call.ticket}, call.op, call.signature);
  context_.note_origin({});  // After a failure it stays, for the ranks that are still asking.
}

void Sequencer::await_gpu() {
  const auto last = std::move(last_on_gpu_);
  // The watchdog enforces the timeout.
  last->wait(Deadline::never(), [this] { context_.errors.check_wait(); });
  if (last->failure()) last->failure()->raise();
}

void Sequencer::push(Task::Kind what) {
  const std::lock_guard lock(mutex_);
  context_.errors.require_healthy();
  if (!worker_.joinable()) worker_ = start_thread("rankwise-work", [this] { work(); });
  Task& task = tasks_.emplace_back(Task{0, std::move(what)});
  // The ticket is taken last, because one that an exception lost would block all later calls.
  task.ticket = take_ticket().first;
  if (const auto* call = std::get_if<std::shared_ptr<AsyncCall>>(&task.what))
    (*call)->ticket = task.ticket;
  ++unfinished_;
  if (!polling_ || !std::holds_alternative<DeferredCheckPtr>(task.what)) queued_.notify_one();
}

std::shared_ptr<AsyncCall> Sequencer::start(const Op& op, const Signature& signature) {
  auto call = std::make_shared<AsyncCall>(op, signature);
  if (!op.ordered) call->starter = std::this_thread::get_id();
  push(call);
  return call;
}

void Sequencer::compare(DeferredCheckPtr call) { push(std::move(call)); }

void Sequencer::compare_oldest(std::unique_lock<std::mutex>& lock) {
  const std::uint64_t first = tasks_.front().ticket;
  std::vector<DeferredCheckPtr> batch;
  for (const Task& task : tasks_) {
    const auto* check = std::get_if<DeferredCheckPtr>(&task.what);
    if (check == nullptr || task.ticket != first + batch.size() ||
        batch.size() == DeferredCheck::kMaxBatch)
      break;
    batch.push_back(*check);
  }
  lock.unlock();

  std::size_t count = 0;
  {
    const NoInterruptScope uninterrupted;
    Turn turn(*this, {first});
    count = compare_batch(batch, calls_ + 1, backend_, context_);
    calls_ += count;
    last_on_gpu_ = batch[count - 1];
    turn.extend(count - 1);
  }
  lock.lock();
  tasks_.erase(tasks_.begin(), tasks_.begin() + count);
  unfinished_ -= count;
}

void Sequencer::work() {
  constexpr int kIdlePolls = 100;
  context_.stalls.note_worker();
  const auto has_work = [this] { return stopping_ || !tasks_.empty(); };
  for (;;) {
    std::unique_lock lock(mutex_);
    for (int polls = polling_ ? kIdlePolls : 0; polls > 0 && !has_work(); --polls) {
      queued_.wait_for(lock, std::chrono::milliseconds(1));
    }
    polling_ &= has_work();
    queued_.wait(lock, has_work);
    if (tasks_.empty()) return;
    if (std::holds_alternative<DeferredCheckPtr>(tasks_.front().what)) {
      polling_ = true;
      compare_oldest(lock);
      continue;
    }
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();

    const auto* call = std::get_if<std::shared_ptr<AsyncCall>>(&task.what);
    std::optional<Failure> failure;
    try {
      call != nullptr ? execute_started(**call)
                      : skip({task.ticket}, std::get<std::string>(task.what));
    } catch (...) {
      failure = context_.errors.abort("could not make a call: " + Failure::current().message);
    }
    if (call != nullptr) (*call)->finish(std::move(failure));
    --unfinished_;
  }
}

void Sequencer::drain() { const Turn turn(*this, take_ticket()); }

void Sequencer::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  std::thread worker = std::move(worker_);
  lock.unlock();
  queued_.notify_one();
  if (worker.joinable()) worker.join();
}

}  // namespace rankwise::group
