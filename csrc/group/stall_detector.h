#pragma once

#include <thread>

#include "diagnostics/wait_graph.h"
#include "group/mismatch_reporter.h"

namespace rankwise::group {

/// Times a group's waits, and finds the late rank that is to blame when one lasts too long. It also
/// tells other ranks what this one is waiting for. Any thread may use it.
///
/// A `timeout` of 0 stands for the group's, as in Op.
class StallDetector {
 public:
  /// While one exists, a thread of the program is waiting for the calls of the group's worker. Only
  /// then do the worker's waits count as this rank's.
  class Blocked {
   public:
    explicit Blocked(StallDetector& stalls) : stalls_(stalls) { ++stalls_.blocked_; }
    ~Blocked() { --stalls_.blocked_; }
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;

   private:
    StallDetector& stalls_;
  };

  StallDetector(const GroupClient& client, ErrorState& errors, MismatchReporter& mismatches,
                Seconds timeout)
      : client_(client), errors_(errors), mismatches_(mismatches), timeout_(timeout) {}

  Seconds timeout() const { return timeout_; }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  /// Warns when a wait has grown long, and throws TimeoutError at its timeout. `describe` says what
  /// waits for whom. If those ranks are waiting too, the ranks at the end of the chain are blamed.
  void check_timeout(Stall& stall, Seconds timeout, const std::function<Failure()>& describe);
  /// Shows a wait to the other ranks, once it has lasted a moment.
  void register_wait(Stall& stall, const std::function<diagnostics::Wait()>& describe);
  /// Does both for a collective, as backends::Monitor::stalled describes.
  void check_collective(Stall& stall, const Signature& call, Seconds timeout,
                        const std::function<std::vector<PendingRank>()>& pending);

  /// Waits at the coordinator for all the group's ranks. `check` may throw to end the wait.
  coordinator::Payloads barrier(std::string_view name, std::string payload = {},
                                Seconds timeout = {}, const std::function<void()>& check = {});

  void note_worker() { worker_ = std::this_thread::get_id(); }
  bool is_worker() const { return worker_ == std::this_thread::get_id(); }
  /// Whether this rank is waiting, and so are all the ranks that its waits lead to.
  bool is_deadlocked() const;

  /// These note which collective this rank, or its GPU, has reached.
  void entered(const Signature& call);
  void reached_on_gpu(const Signature& call) { reached_on_gpu_ = call.sequence; }
  /// Asks which ranks' GPUs have not reached the call.
  std::vector<int> behind_on_gpu(const Signature& call) const;

  /// Keeps showing the current waits for a while after a timeout has ended them, since other ranks
  /// may be about to follow their own waits through this one.
  void keep_waits();
  /// Answers Query::Waits or Query::Progress.
  std::string answer(Query query) const;

 private:
  struct Registration {
    diagnostics::Wait wait;
    bool by_worker = false;
  };

  Seconds or_default(Seconds timeout) const {
    return timeout.count() > 0 ? timeout : timeout_.load();
  }
  /// Asks which ranks have not reached the call. One that does not answer counts as behind.
  std::vector<PendingRank> behind(const Signature& call) const;
  /// Moves the blame for a timeout to where the waits of the blamed ranks lead.
  void follow_chain(Failure& timeout) const;
  std::vector<diagnostics::Wait> waits_locked() const;

  const GroupClient& client_;
  ErrorState& errors_;
  MismatchReporter& mismatches_;
  std::atomic<Seconds> timeout_;
  std::atomic<std::uint32_t> reached_on_gpu_{0};
  std::atomic<int> blocked_{0};
  std::atomic<std::thread::id> worker_;

  mutable std::mutex mutex_;
  Signature entered_;
  std::vector<std::weak_ptr<Registration>> registrations_;
  std::vector<diagnostics::Wait> timed_out_;
  Deadline timed_out_expiry_ = Deadline::never();
};

}  // namespace rankwise::group
