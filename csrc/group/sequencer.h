#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <variant>

#include "group/gpu/deferred_check.h"
#include "group/group_context.h"

namespace rankwise::group {

/// A collective on host memory that the Sequencer's worker runs.
struct AsyncCall final : Completion {
  AsyncCall(const Op& call, const Signature& checked)
      : op(call), signature(checked), origin(call.origin != nullptr ? call.origin : "") {}

  const Op op;
  Signature signature;
  const std::string origin;
  std::uint64_t ticket = 0;
  std::thread::id starter;  ///< It is not set if the caller keeps its threads' calls in order.
};

/// Runs a group's collectives one at a time, in the order in which they were called. Each takes a
/// ticket. A blocking call runs on its caller's thread, and the others on one worker.
///
/// If two threads wait for collectives of their own at once, then chance has ordered those calls,
/// and may have ordered them differently on another rank. That fails the group.
class Sequencer final : private backends::TimestampHook::Listener {
 public:
  Sequencer(Backend& backend, GroupContext& context)
      : backend_(backend), timestamp_hook_(backend.timestamp_hook()), context_(context) {}
  /// The group must have failed or closed.
  ~Sequencer();

  /// Returns the call's number, which it also puts into the signature.
  std::uint64_t run(const Op& op, Signature& signature) {
    const Ticket ticket = take_ticket(op.ordered ? 1 : kBlocking);
    const Turn turn(*this, ticket);
    return execute(ticket, op, signature);
  }
  std::shared_ptr<AsyncCall> start(const Op& op, const Signature& signature);

  /// Waits for a started call until the deadline. After an exception the call is done.
  void await(AsyncCall& call, const Deadline& deadline);

  /// Uses up the next call's number, and tells the peers why. It does not wait.
  void refuse(std::string reason);

  /// Whether the worker has calls to finish.
  bool has_started_calls() const { return unfinished_ > 0; }

  /// Has the worker compare a GPU call. While such calls keep coming the worker polls for them
  /// every millisecond, so that the caller makes no system call. wake_worker() makes it poll now.
  void compare(DeferredCheckPtr call);
  void wake_worker() { queued_.notify_one(); }

  /// Waits for the calls made so far. Once the group has failed, no later one uses the backend.
  void drain();

  /// Ends the worker, after its last callback. The group must have failed.
  void stop();

 private:
  /// A blocking call takes this many numbers for its ticket, and others take one. So the distance
  /// between two tickets tells whether a blocking call lies between them, at no cost to that call.
  static constexpr std::uint64_t kBlocking = std::uint64_t{1} << 32;
  static constexpr std::uint64_t kNoTicket = ~std::uint64_t{0};

  struct Ticket {
    std::uint64_t first;
    std::uint64_t count = 1;
  };

  /// What the worker does at one ticket. The string is the reason for a refusal.
  struct Task {
    using Kind = std::variant<std::shared_ptr<AsyncCall>, DeferredCheckPtr, std::string>;
    std::uint64_t ticket;
    Kind what;
  };

  /// Holds the turn of one ticket.
  class Turn {
   public:
    Turn(Sequencer& sequencer, Ticket ticket) : sequencer_(sequencer), ticket_(ticket) {
      if (!sequencer.is_serving(ticket)) sequencer.wait_for_turn(ticket);
    }
    ~Turn() { sequencer_.pass(ticket_); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    /// Takes over the next tickets too.
    void extend(std::size_t tickets) { ticket_.count += tickets; }

   private:
    Sequencer& sequencer_;
    Ticket ticket_;
  };

  /// This is sequentially consistent, so that a blocking call and a wait cannot both miss the
  /// other.
  Ticket take_ticket(std::uint64_t count = 1) { return {next_.fetch_add(count), count}; }
  bool is_serving(Ticket ticket) const {
    return serving_.load(std::memory_order_acquire) == ticket.first;
  }
  void pass(Ticket ticket) {
    serving_.store(ticket.first + ticket.count, std::memory_order_release);
    turns_.notify();
  }
  void wait_for_turn(Ticket ticket);

  /// Fails the group if the ticket's call is unfinished, and so is `awaited` or a blocking call
  /// before `end`.
  void check_overlap(std::uint64_t ticket, std::uint64_t end, std::uint64_t awaited);
  void watch_for_overlap();

  void skip(Ticket ticket, std::string_view reason);
  /// The caller holds the ticket's turn.
  std::uint64_t execute(Ticket ticket, const Op& op, Signature& signature);
  void execute_started(AsyncCall& call);
  void began(std::uint64_t when) override { context_.recorder.begin(calls_, *running_, when); }
  /// Runs a started call on this thread if it is next and the worker has not taken it yet, which
  /// saves waking this thread again.
  void run_if_waiting(AsyncCall& call);
  void push(Task::Kind what);
  void work();
  void compare_oldest(std::unique_lock<std::mutex>& lock);
  void await_gpu();

  Backend& backend_;
  backends::TimestampHook* timestamp_hook_;
  GroupContext& context_;
  std::atomic<std::uint64_t> next_{0};
  std::atomic<std::uint64_t> serving_{0};
  std::atomic<std::uint64_t> awaited_{kNoTicket};  ///< A call that its starter is waiting for.
  std::atomic<std::size_t> unfinished_{0};
  EventCount turns_;
  std::uint64_t calls_ = 0;  ///< The holder of the turn owns this and the next four.
  std::thread::id last_caller_ = std::this_thread::get_id();
  int watches_left_ = 4;
  const Signature* running_ = nullptr;
  DeferredCheckPtr last_on_gpu_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  bool polling_ = false;
  std::thread worker_;
};

}  // namespace rankwise::group
