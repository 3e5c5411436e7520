#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "backends/interface/backend.h"
#include "group/oob_router.h"
#include "diagnostics/wait_graph.h"
#include "coordinator/client.h"

namespace rankwise::group {

/// Who a group is.
struct Identity {
  std::string id;
  int rank = 0;
  std::vector<int> global_ranks;

  int size() const { return static_cast<int>(global_ranks.size()); }
  int global_rank() const { return global_ranks[rank]; }
};

/// The last error of any of a job's groups in this process. If the process leaves its other groups
/// just after it, then the ranks that it blamed are at fault there too.
class RecentFailure {
 public:
  void set(std::optional<Failure> failure);
  std::optional<Failure> get() const;

 private:
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  Deadline expiry_ = Deadline::never();
};

/// The one failure path. It keeps a group's first error, tells the peers, and wakes the waiters.
/// Ranks are the group's own unless they are called global. Any thread may use it.
class Health final : public backends::Monitor, private store::CoordinatorClient::Listener {
 public:
  /// The ranks that refused one collective, and their reasons.
  using Refusals = std::map<int, std::string>;

  /// While one exists, a thread of the program is waiting for the calls of the group's worker.
  class Blocked {
   public:
    explicit Blocked(Health& health) : health_(health) { ++health_.blocked_; }
    ~Blocked() { --health_.blocked_; }
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;

   private:
    Health& health_;
  };

  Health(Identity identity, Seconds timeout, std::shared_ptr<store::CoordinatorClient> coordinator,
         RecentFailure& recent);
  ~Health() override;

  const Identity& identity() const { return identity_; }
  Seconds timeout() const { return timeout_; }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  backends::OobChannel& oob() { return letterbox_; }

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  /// The first error. Only once failed().
  const Failure& failure() const { return failure_; }
  void require_healthy() const {
    if (failed()) failure_.raise();
  }

  /// These fail the group, unless it has failed already, and return its first error.
  /// The peers fail at once with the same error.
  const Failure& fail(const Failure& failure) { return settle(failure, store::Notice::Failed); }
  /// The peers fail only if they come to need this rank.
  const Failure& give_up(const Failure& failure) { return settle(failure, store::Notice::Left); }
  /// The peers are told that this rank did `what`, such as "was interrupted".
  const Failure& abort(std::string_view what);
  /// The peers are not told, until leave().
  void close();
  /// As close(), for shrink(). If the group has failed, the peers fail at once.
  void retire();
  /// Makes the peers fail at once after all, if the first error did not. `deed` is what this rank
  /// did about the error, such as "dropped its GPU calls".
  void spread(std::string_view deed);

  /// Tells the peers that this rank has skipped the collective of that number.
  void refuse(std::uint32_t sequence, std::string_view reason);

  /// Null after leave().
  std::shared_ptr<store::CoordinatorClient> coordinator() const;

  /// Says that this rank makes no more calls, and lets go of the store.
  void leave();

  /// `wake` runs after a failure or a departure. It must not block.
  void set_waker(std::function<void()> wake);

  /// Runs the program's interrupt check. If that throws, the group fails and the exception goes on.
  void check_interrupt();
  /// For a wait to run between its sleeps: throws the group's error, or an interrupt.
  void check_wait() {
    require_healthy();
    check_interrupt();
  }

  /// The ranks that have left, each with the error that made it leave, if one did.
  using Departures = std::map<int, std::optional<Failure>>;
  bool anyone_left() const { return anyone_left_.load(std::memory_order_acquire); }
  Departures departures() const;

  /// The error for `call`, such as "send(...)", needing `ranks`, who are all among `departures`.
  Failure deserted(const Departures& departures, const std::vector<int>& ranks,
                   std::string_view call) const;

  /// Warns when a wait has grown long, and throws TimeoutError at the group's timeout. `describe`
  /// says what waits for whom. If those ranks wait too, the ranks at the end of the chain are
  /// blamed.
  void watch_clock(backends::Stall& stall, const std::function<Failure()>& describe);

  /// Lets other ranks see a wait, once it has lasted a moment.
  void list_wait(backends::Stall& stall, const std::function<Wait()>& describe);
  /// Says that the calling thread is the worker, whose waits need not hold the program up.
  void note_worker() { worker_ = std::this_thread::get_id(); }
  bool is_worker() const { return worker_ == std::this_thread::get_id(); }
  /// Whether this rank waits, and so do all the ranks that its waits lead to.
  bool is_deadlocked() const;

  /// Says which collective this rank's GPU has reached, and asks whose has not reached one.
  void reached_on_gpu(const backends::Signature& call) { reached_on_gpu_ = call.sequence; }
  std::vector<int> behind_on_gpu(const backends::Signature& call) const;

  /// "rank 3 (node-b, pid 4121)", or for many "ranks 0-2, 4-7", in global ranks.
  std::string name(const std::vector<int>& ranks) const;
  /// Ascending.
  std::vector<int> to_global(const std::vector<int>& ranks) const;

  /// Waits at the store for all the group's ranks. `stalled` may throw to end the wait.
  std::map<int, std::string> meet(std::string_view meeting, std::string note,
                                  const std::function<void()>& stalled = {});

  void stalled(backends::Stall& stall, const backends::Signature& call,
               const std::function<std::vector<backends::PendingRank>()>& absent) override;
  void compare(std::span<const backends::Signature> calls) override;
  void entered(const backends::Signature& call) override;
  bool gone(int rank) const override;
  void connection_failed(int rank, Failure::Kind kind, std::string_view trouble,
               std::string_view details) override;

 private:
  struct Listing {
    Wait wait;
    bool by_worker = false;
  };

  void hear(const store::Notice& notice) override;
  std::string answer(store::Query query, const std::string& group) const override;
  /// The ranks that have not reached the call, as far as they or their silence say.
  std::vector<backends::PendingRank> call_roll(const backends::Signature& call) const;
  const Failure& settle(const Failure& failure, std::optional<store::Notice::Kind> tell);
  void settle_locked(const Failure& failure);
  std::string name_global(const std::vector<int>& ranks) const;
  /// Passes the blame for a timeout on to where the waits of the blamed ranks lead.
  void follow_chain(Failure& timeout) const;
  std::vector<Wait> waits_locked() const;
  void hear_refusal_locked(const store::Notice& notice);
  Refusals refusals(std::uint32_t sequence) const;

  RecentFailure& recent_;
  const Identity identity_;
  std::atomic<Seconds> timeout_;
  std::map<int, int> local_ranks_;  ///< By global rank.

  std::atomic<bool> failed_{false};
  std::atomic<bool> anyone_left_{false};
  std::atomic<std::uint32_t> reached_on_gpu_{0};
  std::atomic<int> blocked_{0};
  std::atomic<std::thread::id> worker_;
  Failure failure_;  ///< Written once, before `failed_`.

  mutable std::mutex mutex_;
  std::shared_ptr<store::CoordinatorClient> coordinator_;  ///< Null after leave().
  Departures departures_;
  std::function<void()> wake_;
  bool told_peers_ = false;
  std::optional<Failure> parting_;  ///< For those who need this rank after it has left.
  bool failed_for_all_ = false;
  backends::Signature entered_;
  std::map<std::uint32_t, Refusals> refusals_;  ///< Of the calls that not all ranks have refused.
  std::vector<std::weak_ptr<Listing>> listings_;
  /// Waits that a timeout has ended are shown a little longer, to those who waited for this rank.
  std::vector<Wait> timed_out_;
  Deadline timed_out_expiry_ = Deadline::never();

  OobRouter letterbox_;
};

}  // namespace rankwise::group
