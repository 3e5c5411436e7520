#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "backends/interface/backend.h"
#include "group/comparison.h"
#include "group/health.h"
#include "group/journal.h"

namespace rankwise::group {

/// Runs a group's collectives one at a time, in the order in which they were called. Each takes a
/// ticket. A blocking call runs on its caller's thread, and the others on one worker.
class Sequencer final : private backends::Stopwatch::Listener {
 public:
  Sequencer(backends::Backend& backend, Health& health, Journal& journal)
      : backend_(backend), stopwatch_(backend.stopwatch()), health_(health), journal_(journal) {}
  /// The group must have failed or closed.
  ~Sequencer();

  /// Returns the call's number, which it also puts into the signature.
  std::uint64_t run(const Op& op, backends::Signature& signature) {
    return execute(take_ticket(), op, signature);
  }
  void start(const Op& op, const backends::Signature& signature, std::shared_ptr<Completion> end);

  /// Has the worker compare a GPU call. While such calls keep coming it looks for them every
  /// millisecond, so that the caller makes no system call. hurry() makes it look now.
  void compare(std::shared_ptr<Comparison> call);
  void hurry() { queued_.notify_one(); }

  /// Waits for the calls made so far. Once the group has failed, no later one uses the backend.
  void drain();

  /// Ends the worker, after its last callback. The group must have failed.
  void stop();

 private:
  struct Task {
    std::uint64_t ticket;
    Op op;
    backends::Signature signature;
    std::shared_ptr<Completion> end;
    std::shared_ptr<Comparison> comparison{};  ///< In place of the three above.
  };

  /// Holds the turn of one ticket.
  class Turn {
   public:
    Turn(Sequencer& sequencer, std::uint64_t ticket) : sequencer_(sequencer), ticket_(ticket) {
      if (!sequencer.is_serving(ticket)) sequencer.wait_for_turn(ticket);
    }
    ~Turn() { sequencer_.pass(ticket_); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    /// Takes over the next tickets too.
    void extend(std::size_t tickets) { ticket_ += tickets; }

   private:
    Sequencer& sequencer_;
    std::uint64_t ticket_;
  };

  std::uint64_t take_ticket() { return next_.fetch_add(1, std::memory_order_relaxed); }
  bool is_serving(std::uint64_t ticket) const {
    return serving_.load(std::memory_order_acquire) == ticket;
  }
  void pass(std::uint64_t ticket) {
    serving_.store(ticket + 1, std::memory_order_release);
    turns_.ring();
  }
  void wait_for_turn(std::uint64_t ticket);

  std::uint64_t execute(std::uint64_t ticket, const Op& op, backends::Signature& signature);
  void began(std::uint64_t when) override { journal_.begin(calls_, *running_, when); }
  void push(Task task);
  void work();
  void compare_oldest(std::unique_lock<std::mutex>& lock);
  void await_gpu();

  backends::Backend& backend_;
  backends::Stopwatch* stopwatch_;
  Health& health_;
  Journal& journal_;
  std::atomic<std::uint64_t> next_{0};
  std::atomic<std::uint64_t> serving_{0};
  Bell turns_;
  std::uint64_t calls_ = 0;  ///< Guarded by the turn, as are the next two.
  const backends::Signature* running_ = nullptr;
  std::shared_ptr<Comparison> last_on_gpu_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  bool polling_ = false;
  std::thread worker_;
};

}  // namespace rankwise::group
