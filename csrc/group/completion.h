#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/event_count.h"
#include "base/failure.h"
#include "base/process.h"

namespace rankwise::group {

/// The outcome of a call, which is the state behind a Work.
class Completion {
 public:
  explicit Completion(bool message = false) : message_(message) {}
  virtual ~Completion() = default;

  const ForkGuard& fork_guard() const { return fork_guard_; }
  bool is_message() const { return message_; }

  /// Returns the stream of the buffers, if a GPU carries out the call.
  virtual std::optional<void*> stream() const { return std::nullopt; }
  /// Whether such a call is on its stream. One that has to wait for a connection may return before.
  virtual bool is_launched() const { return true; }
  /// Makes a stream wait for such a call, which must be launched. Returns what sender() will.
  virtual int precede(void* /*stream*/) { return sender_; }

  /// Whether it is a receive that a GPU carries out.
  virtual bool receives_on_gpu() const { return false; }

  /// A call is either claimed by a wait that returns it, or cancelled. These return false if the
  /// other has come first, and cancel() also if it has been called before.
  bool claim() { return settle_as(Claimed) != Cancelled; }
  bool cancel() { return settle_as(Cancelled) == Open; }

  bool done() const { return done_.load(std::memory_order_acquire); }

  /// Call these only once done() is true.
  const std::optional<Failure>& failure() const { return failure_; }
  int sender() const { return sender_; }

  /// Call it once, holding no lock, when the library has let go of the buffers.
  void finish(std::optional<Failure> failure, int sender = -1);

  /// `owner` is any address, by which the callback can be removed if it has not begun to run.
  void add_done_callback(std::function<void()> callback, const void* owner = nullptr);
  void remove_done_callbacks(const void* owner);

  /// Waits until done() or the deadline. `stalled` runs before each sleep, and may throw.
  void wait(const Deadline& deadline, const std::function<void()>& stalled);

 private:
  enum Outcome : std::uint8_t { Open, Claimed, Cancelled };

  /// Returns the earlier outcome.
  Outcome settle_as(Outcome outcome) {
    Outcome before = Open;
    outcome_.compare_exchange_strong(before, outcome);
    return before;
  }

  ForkGuard fork_guard_;

  bool message_;
  int sender_ = -1;
  std::optional<Failure> failure_;
  std::atomic<bool> done_{false};
  std::atomic<Outcome> outcome_{Open};
  EventCount event_count_;
  std::mutex mutex_;
  std::vector<std::pair<const void*, std::function<void()>>> callbacks_;
};

class ReentrantCallError : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void refuse_reentrant_call();

/// Throws Error if this thread is in a signal handler or a callback, where waiting could deadlock.
inline void require_not_reentrant() {
  if (NoInterruptScope::active()) refuse_reentrant_call();
}

}  // namespace rankwise::group
