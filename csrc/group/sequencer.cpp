#include "group/sequencer.h"

#include <fmt/core.h>

#include <utility>

#include "group/dispatch.h"

namespace rankwise::group {

Sequencer::~Sequencer() { stop(); }

void Sequencer::check_overlap(std::uint64_t ticket, std::uint64_t end, std::uint64_t awaited) {
  const std::uint64_t serving = serving_;
  const auto ahead = [&](std::uint64_t of) { return static_cast<std::int64_t>(of - serving); };
  const bool overlaps = ahead(ticket) >= 0 && (std::cmp_greater_equal(ahead(end), kBlocking) ||
                                               (awaited != kNoTicket && ahead(awaited) >= 0));
  const Identity& group = health_.identity();
  if (!overlaps || group.size() == 1 || health_.failed()) return;
  health_.fail(
      {Failure::Mismatch,
       fmt::format("two threads of {} made collectives on group \"{}\" at the same time, so "
                   "their calls could pair with the wrong ones on other ranks.\n"
                   "Use a group for each thread, from split() or new_group().",
                   health_.name({group.rank}), group.id),
       {group.global_rank()}});
}

/// Threads that begin together may each finish a short call before the next has made its own, in a
/// different order on each rank. So the first few calls from another thread give the rest time to
/// show up.
void Sequencer::watch_for_overlap() {
  constexpr Seconds kWatchTime{0.02};
  last_caller_ = std::this_thread::get_id();
  if (watches_left_ == 0 || health_.identity().size() == 1) return;
  --watches_left_;
  const NoInterruptScope uninterrupted;
  poll_until(Deadline(kWatchTime), [this] { return health_.failed(); });
}

void Sequencer::wait_for_turn(Ticket ticket) {
  if (ticket.count == kBlocking) check_overlap(ticket.first, ticket.first, awaited_);
  std::optional<Health::Blocked> blocked;
  if (!health_.is_worker()) blocked.emplace(health_);
  // This needs no deadline, because each call ahead has its own.
  const auto ready = [&] { return is_serving(ticket); };
  wake_worker();
  try {
    turns_.wait(true, ready, [this] { health_.check_interrupt(); });
  } catch (...) {
    // The group has failed, so the calls ahead end soon. Those behind still need the turn passed.
    turns_.wait(true, ready, [] {});
    pass(ticket);
    throw;
  }
}

void Sequencer::await(AsyncCall& call, const Deadline& deadline) {
  const bool is_own = call.starter == std::this_thread::get_id();
  if (is_own) {
    const std::uint64_t other = awaited_.exchange(call.ticket);
    check_overlap(call.ticket, next_, other);
  }
  const Health::Blocked blocked(health_);
  try {
    call.wait(deadline, [this] { health_.check_interrupt(); });
  } catch (...) {
    call.wait(Deadline::never(), [] {});  // The caller may free the buffers next.
    throw;
  }
  std::uint64_t mine = call.ticket;
  if (is_own) awaited_.compare_exchange_strong(mine, kNoTicket);
}

void Sequencer::skip(Ticket ticket, std::string_view reason) {
  const Turn turn(*this, ticket);
  if (health_.failed()) return;
  const auto sequence = static_cast<std::uint32_t>(++calls_);
  recorder_.begin(calls_, {.dtype = {}, .sequence = sequence, .kind = backends::Signature::kRefused},
                 ticks());
  recorder_.end(calls_, CallRecord::Failed, ticks());
  health_.refuse(sequence, reason);
}

void Sequencer::refuse(std::string reason) {
  std::uint64_t ticket = serving_;
  if (next_.compare_exchange_strong(ticket, ticket + 1)) return skip({ticket}, reason);
  try {
    push({0, {}, {}, nullptr, nullptr, std::move(reason)});
  } catch (const std::exception&) {
    health_.abort("could not refuse a call: " + Failure::current().message);
  }
}

std::uint64_t Sequencer::execute(Ticket ticket, const Op& op, backends::Signature& signature) {
  const Turn turn(*this, ticket);
  if (ticket.count == kBlocking && last_caller_ != std::this_thread::get_id()) [[unlikely]] {
    watch_for_overlap();
  }
  health_.require_healthy();
  signature.sequence = static_cast<std::uint32_t>(++calls_);
  running_ = &signature;
  constexpr std::size_t kSmall = 8192;
  const bool hooked = timestamp_hook_ != nullptr && op.input.bytes() <= kSmall &&
                      op.output.bytes() <= kSmall && op.staging == nullptr && !last_on_gpu_;
  hooked ? timestamp_hook_->arm(*this) : began(ticks());
  try {
    if (last_on_gpu_ && op.kind == OpKind::Barrier) await_gpu();
    dispatch(op, signature, backend_, health_);
  } catch (...) {
    if (hooked) timestamp_hook_->stop();
    recorder_.end(calls_, CallRecord::Failed, ticks());
    // Whatever it was, this rank is now out of step.
    if (!health_.failed()) {
      health_.abort(
          fmt::format("failed in {}: {}", signature.describe(), Failure::current().message));
    }
    throw;
  }
  recorder_.end(calls_, CallRecord::Done, hooked ? timestamp_hook_->stop() : ticks());
  return calls_;
}

void Sequencer::await_gpu() {
  const auto last = std::move(last_on_gpu_);
  // The watchdog keeps the time.
  last->wait(Deadline::never(), [this] { health_.check_wait(); });
  if (last->failure()) last->failure()->raise();
}

void Sequencer::push(Task task) {
  const std::lock_guard lock(mutex_);
  health_.require_healthy();
  if (!worker_.joinable()) worker_ = start_thread("rankwise-work", [this] { work(); });
  tasks_.push_back(std::move(task));
  // Last, because a ticket that is lost would block the rest.
  tasks_.back().ticket = take_ticket().first;
  if (tasks_.back().end) tasks_.back().end->ticket = tasks_.back().ticket;
  ++unfinished_;
  if (!polling_ || !tasks_.back().comparison) queued_.notify_one();
}

void Sequencer::start(const Op& op, const backends::Signature& signature,
                      std::shared_ptr<AsyncCall> end) {
  if (!op.ordered) end->starter = std::this_thread::get_id();
  push({0, op, signature, std::move(end)});
}

void Sequencer::compare(std::shared_ptr<DeferredCheck> call) {
  push({0, {}, {}, nullptr, std::move(call)});
}

void Sequencer::compare_oldest(std::unique_lock<std::mutex>& lock) {
  constexpr std::size_t kMostTogether = 256;
  const std::uint64_t first = tasks_.front().ticket;
  std::vector<std::shared_ptr<DeferredCheck>> calls;
  for (const Task& task : tasks_) {
    if (!task.comparison || task.ticket != first + calls.size()) break;
    calls.push_back(task.comparison);
    if (calls.size() == kMostTogether) break;
  }
  lock.unlock();

  std::size_t count = calls.size();
  {
    const NoInterruptScope uninterrupted;
    Turn turn(*this, {first});
    try {
      health_.require_healthy();
      for (std::size_t i = 0; i < count; ++i) {
        calls[i]->number = calls_ + 1 + i;
        calls[i]->signature.sequence = static_cast<std::uint32_t>(calls[i]->number);
        recorder_.begin(calls[i]->number, calls[i]->signature, calls[i]->made);
      }
      count = group::compare(calls, backend_);
      calls_ += count;
      last_on_gpu_ = calls[count - 1];
      for (std::size_t i = 0; i < count; ++i) calls[i]->agreed = true;
    } catch (...) {
      health_.abort("could not compare a call: " + Failure::current().message);
      for (const auto& call : calls) recorder_.end(*call, CallRecord::Failed);
    }
    turn.extend(count - 1);
  }
  lock.lock();
  tasks_.erase(tasks_.begin(), tasks_.begin() + count);
  unfinished_ -= count;
}

void Sequencer::work() {
  constexpr int kPolls = 100;
  health_.note_worker();
  const auto has_work = [this] { return stopping_ || !tasks_.empty(); };
  for (;;) {
    std::unique_lock lock(mutex_);
    for (int polls = polling_ ? kPolls : 0; polls > 0 && !has_work(); --polls) {
      queued_.wait_for(lock, std::chrono::milliseconds(1));
    }
    polling_ &= has_work();
    queued_.wait(lock, has_work);
    if (tasks_.empty()) return;
    if (tasks_.front().comparison) {
      polling_ = true;
      compare_oldest(lock);
      continue;
    }
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();

    std::optional<Failure> failure;
    try {
      task.refusal ? skip({task.ticket}, *task.refusal)
                   : void(execute({task.ticket}, task.op, task.signature));
    } catch (...) {
      failure = health_.abort("could not make a call: " + Failure::current().message);
    }
    if (task.end) task.end->finish(std::move(failure));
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
