#pragma once

#include <atomic>

#include "group/group_client.h"

namespace rankwise::group {

/// The last error of any of a job's groups in this process. If the process leaves its other groups
/// just after that error, the ranks that it blamed are at fault in those groups too.
class RecentFailure {
 public:
  /// How long after an error a rank may still be exiting because of it.
  static constexpr Seconds kLifetime{5};

  void set(std::optional<Failure> failure);
  std::optional<Failure> get() const;

 private:
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  Deadline expiry_ = Deadline::never();
};

/// The one path that every failure takes. It keeps a group's first error, tells the peers and wakes
/// the waiters. It also knows which ranks have left. Any thread may use it.
class ErrorState {
 public:
  /// `on_timeout` runs just before a timeout becomes the first error.
  ErrorState(GroupClient& client, RecentFailure& recent, std::function<void()> on_timeout)
      : client_(client), recent_(recent), on_timeout_(std::move(on_timeout)) {}

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  /// Returns the first error. Call it only once failed() is true.
  const Failure& failure() const { return failure_; }
  void require_healthy() const {
    if (failed()) failure_.raise();
  }

  // The next three fail the group, unless it has failed already, and return its first error.

  /// The peers fail at once with the same error.
  const Failure& fail(const Failure& failure) {
    return set_error(failure, coordinator::Event::Failed);
  }
  /// The peers fail only if they come to need this rank.
  const Failure& fail_locally(const Failure& failure) {
    return set_error(failure, coordinator::Event::Left);
  }
  /// The peers fail at once, and are told that this rank did `what`, such as "was interrupted".
  const Failure& abort(std::string_view what);

  /// Fails the group here because it was closed. The peers learn of it only from leave().
  void close();
  /// As close(), for shrink(). If the group had failed already, the peers now fail at once.
  void replace();
  /// Broadcasts the error as fatal, if the peers were so far told only that this rank left.
  /// `action` is what this rank did about the error, such as "dropped its GPU calls".
  void escalate(std::string_view action);
  /// Tells the peers that this rank makes no more calls, and disconnects the GroupClient.
  void leave();

  /// Notes that the program has been given the error, if there is one. Returns false if it had
  /// been.
  bool mark_reported() { return !failed() || !reported_.exchange(true); }
  bool reported() const { return reported_; }
  /// As require_healthy(), for an error that is sure to reach the program.
  void report_if_failed();
  /// Fails the group with the error of a call that the program has waited for, and throws that.
  [[noreturn]] void report(const Failure& failure);

  /// `wake` runs after a failure or a departure, and from wake(). It must not block.
  void set_waker(std::function<void()> wake);
  void wake() const;

  /// Runs the program's interrupt check. If that throws, the group fails and the exception goes on.
  void check_interrupt();
  /// A wait calls this between its sleeps. It throws the group's error, or an interrupt.
  void check_wait() {
    require_healthy();
    check_interrupt();
  }

  /// The ranks that have left, each with the error that made it leave, if there was one.
  using Departures = std::map<int, std::optional<Failure>>;
  bool anyone_left() const { return anyone_left_.load(std::memory_order_acquire); }
  Departures departures() const;
  /// Whether the rank has left the group, or the group has failed on all ranks.
  bool gone(int rank) const;
  /// The error of a `call`, such as "send(...)", that needs `ranks`, which are all in `departures`.
  Failure peer_left_error(const Departures& departures, const std::vector<int>& ranks,
                          std::string_view call) const;

  /// Takes a loss, or a Failed or Left event of this group.
  void on_event(const coordinator::Event& event);

 private:
  const Failure& set_error(const Failure& failure, coordinator::Event::Kind tell);
  void set_error_locked(const Failure& failure);
  Failure aborted(std::string_view what) const;

  GroupClient& client_;
  RecentFailure& recent_;
  std::function<void()> on_timeout_;

  std::atomic<bool> failed_{false};
  std::atomic<bool> reported_{false};
  std::atomic<bool> anyone_left_{false};
  Failure failure_;  ///< It is written once, before `failed_`.

  mutable std::mutex mutex_;
  Departures departures_;
  std::function<void()> wake_;
  bool told_peers_ = false;
  bool failed_for_all_ = false;
  std::optional<Failure>
      cause_of_leaving_;  ///< For the ranks that need this one after it has left.
};

}  // namespace rankwise::group
