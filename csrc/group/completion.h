#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/bell.h"
#include "base/failure.h"
#include "base/process.h"

namespace rankwise::group {

class Core;

/// How a call ends: the state behind a Work.
class Completion {
 public:
  explicit Completion(std::weak_ptr<Core> core, bool message = false)
      : core_(std::move(core)), message_(message) {}

  virtual ~Completion() = default;

  const Origin& origin() const { return origin_; }
  /// Null once the group is being destroyed, which ends the call.
  std::shared_ptr<Core> core() const { return core_.lock(); }
  bool is_message() const { return message_; }

  /// Set for a call that a GPU carries out: the stream of its buffers.
  virtual std::optional<void*> stream() const { return std::nullopt; }
  /// Makes a stream wait for such a call. Returns what sender() will.
  virtual int precede(void* /*stream*/) { return sender_; }

  bool done() const { return done_.load(std::memory_order_acquire); }

  /// Only once done().
  const std::optional<Failure>& failure() const { return failure_; }
  int sender() const { return sender_; }

  /// Call it once, holding no lock, when the library has let go of the buffers.
  void finish(std::optional<Failure> failure, int sender = -1);

  void add_done_callback(std::function<void()> callback);

  /// Waits until done() or the deadline. `stalled` runs before each sleep, and may throw.
  void wait(const Deadline& deadline, const std::function<void()>& stalled);

 private:
  Origin origin_;
  std::weak_ptr<Core> core_;
  bool message_;
  int sender_ = -1;
  std::optional<Failure> failure_;
  std::atomic<bool> done_{false};
  Bell bell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> callbacks_;
};

[[noreturn]] void refuse_reentry();

/// Throws Error if this thread is in a signal handler or a callback, where waiting could deadlock.
inline void require_free_thread() {
  if (Reentry::active()) refuse_reentry();
}

}  // namespace rankwise::group
