#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "rankwise/export.h"
#include "rankwise/runtime.h"

namespace rankwise {

namespace group {
class Completion;
class GroupImpl;
}  // namespace group

class Work;

/// Waits until one of the calls has finished, by success or failure, and returns the lowest index
/// of such a call. They may belong to different groups. When `timeout` passes first, it throws
/// TimeoutError and leaves them running.
RANKWISE_API std::size_t wait_any(std::span<const Work> works,
                                  std::optional<Seconds> timeout = std::nullopt);

/// A call in flight. It finishes only once the library has let go of the call's buffers.
/// Copies refer to the same call, and dropping them does not cancel it.
class RANKWISE_API Work {
 public:
  /// Blocks until the call has finished, and throws its error if it failed. When `timeout` passes
  /// first, throws TimeoutError and leaves the call running and the group usable.
  /// Returns the sender's rank for a receive, else -1.
  ///
  /// For a call on NCCL it makes the buffers' stream wait, and blocks only if there is a timeout.
  /// When it throws, the GPU may go on using the buffers until done().
  int wait(std::optional<Seconds> timeout = std::nullopt) const;

  /// As wait(), but for a call on NCCL it is this cudaStream_t that waits.
  int wait_on(void* stream, std::optional<Seconds> timeout = std::nullopt) const;

  /// Whether the call has finished, by success or failure.
  bool done() const;

  /// Throws the error of a call that has failed, and otherwise returns at once. Unlike wait(), it
  /// only looks: the group does not take the error as reported, and a receive can still be
  /// cancelled.
  void peek() const;

  /// Withdraws a receive that no wait or wait_any has returned, and returns whether it was one. Its
  /// buffer must still be alive and unchanged: a message that has already arrived there goes back
  /// to the group, for the next receive. wait() then throws AbortedError, and the group stays
  /// usable. NCCL cannot withdraw a receive, so there this aborts the group.
  bool cancel() const;

  /// Runs `callback` once the call has finished: at once if it has, else on the thread that
  /// finishes it. The callback may start calls but not wait for any.
  void add_done_callback(std::function<void()> callback) const;

 private:
  friend class Group;
  friend std::size_t wait_any(std::span<const Work> works, std::optional<Seconds> timeout);
  Work(std::shared_ptr<group::Completion> state, std::weak_ptr<group::GroupImpl> owner)
      : state_(std::move(state)), group_(std::move(owner)) {}

  std::shared_ptr<group::Completion> state_;
  std::weak_ptr<group::GroupImpl> group_;  ///< Destroying the group ends the call.
};

}  // namespace rankwise
