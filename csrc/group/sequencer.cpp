#include "group/sequencer.h"

#include <fmt/core.h>

#include "group/dispatch.h"

namespace rankwise::group {

Sequencer::~Sequencer() { stop(); }

void Sequencer::wait_for_turn(std::uint64_t ticket) {
  // This needs no deadline, because each call ahead has its own.
  const auto ready = [&] { return is_serving(ticket); };
  try {
    turns_.wait(true, ready, [this] { health_.check_interrupt(); });
  } catch (...) {
    // The group has failed, so the calls ahead end soon. Those behind still need the turn passed.
    turns_.wait(true, ready, [] {});
    pass(ticket);
    throw;
  }
}

std::uint64_t Sequencer::execute(std::uint64_t ticket, const Op& op,
                                 backends::Signature& signature) {
  const Turn turn(*this, ticket);
  health_.require_healthy();
  signature.sequence = static_cast<std::uint32_t>(++calls_);
  try {
    dispatch(op, signature, backend_, health_);
  } catch (...) {
    // Whatever it was, this rank is now out of step.
    if (!health_.failed()) {
      health_.abort(
          fmt::format("failed in {}: {}", signature.describe(), Failure::current().message));
    }
    throw;
  }
  return calls_;
}

std::uint64_t Sequencer::run(const Op& op, backends::Signature signature) {
  return execute(take_ticket(), op, signature);
}

void Sequencer::start(const Op& op, const backends::Signature& signature,
                      std::shared_ptr<Completion> end) {
  const std::lock_guard lock(mutex_);
  health_.require_healthy();
  if (!worker_.joinable()) worker_ = start_thread("rankwise-work", [this] { work(); });
  tasks_.push_back({0, op, signature, std::move(end)});
  // Last, because a ticket that is lost would block the rest.
  tasks_.back().ticket = take_ticket();
  queued_.notify_one();
}

void Sequencer::work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();

    std::optional<Failure> failure;
    try {
      execute(task.ticket, task.op, task.signature);
    } catch (...) {
      failure = health_.failure();
    }
    task.end->finish(std::move(failure));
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
