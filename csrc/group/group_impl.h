#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "group/gpu/gpu_queue.h"
#include "group/error_state.h"
#include "group/job_context.h"
#include "group/p2p/progress_engine.h"
#include "group/sequencer.h"
#include "group/status_responder.h"

namespace rankwise::group {

/// A group: it validates calls, hands them to the Sequencer, the ProgressEngine or the GpuQueue, and
/// owns their life.
class GroupImpl : public std::enable_shared_from_this<GroupImpl> {
 public:
  /// Collective. Makes the first group of a job.
  static std::shared_ptr<GroupImpl> make(std::shared_ptr<Job> job, int rank, int size);

  const Identity& identity() const { return health_.identity(); }
  int local_rank() const { return local_rank_; }
  const std::string& backend_name() const { return backend_name_; }
  const Job& job() const { return *family_->job; }
  std::optional<int> device() const { return gpu_->device(); }
  bool closed() const { return closed_; }
  bool failed() const { return health_.failed(); }
  Seconds timeout() const { return health_.timeout(); }
  void set_timeout(Seconds timeout) { health_.set_timeout(timeout); }

  int run(const Op& op);
  std::shared_ptr<Completion> start(const Op& op);
  std::vector<std::shared_ptr<Completion>> start_messages(std::span<const Op> ops);
  /// Runs a call, except that on a GPU it is left to the caller's stream, or with `on_side_stream` to the
  /// group's.
  std::shared_ptr<Completion> enqueue(const Op& op, bool on_side_stream);

  /// Waits for a call of this group until the deadline. After an exception the call is done, unless
  /// it is on a GPU.
  void await(Completion& call, const Deadline& deadline);

  /// As those of Group and Work.
  void refuse(const Op& op, std::string_view reason);
  bool cancel(const std::shared_ptr<Completion>& call);
  void drain();

  /// At exit: the error of GPU calls whose outputs the program may have used, if it was never told.
  std::optional<Failure> unreported_failure();

  /// Throws the group's error, if it has one.
  void require_healthy() {
    telling([this] { health_.require_healthy(); });
  }

  /// Fails the group with the error of a call that was waited for, and throws it.
  [[noreturn]] void raise(const Failure& failure);

  /// Collective. Ranks with equal `color` form a group, ordered by `key`. `kind` and `checksum` go
  /// into the signature. Null for a rank without a color.
  std::shared_ptr<GroupImpl> split(std::optional<std::int64_t> color, std::int64_t key,
                              std::uint8_t kind, std::uint64_t checksum);

  /// Collective among `members`, of whom this rank is one.
  std::shared_ptr<GroupImpl> subgroup(const std::vector<int>& members, Seconds timeout);

  /// Collective among the ranks that are left.
  std::shared_ptr<GroupImpl> shrink(std::optional<Seconds> timeout);

  std::vector<CallRecord> history() const { return witness_.status(false).calls; }
  /// Of the whole job, as far as it can be reached.
  JobStatus histories() const;

  void abort(std::string_view reason);
  void close(bool drain);

 private:
  /// The groups of one job in this process.
  struct Family {
    std::shared_ptr<Job> job;
    std::mutex mutex;
    int open = 0;
    bool failed = false;
    RecentFailure recent;
  };

  /// The groups that close with a first group. The family's mutex guards them.
  using Subgroups = std::vector<std::weak_ptr<GroupImpl>>;

  /// The subgroups of one list of ranks.
  struct Namesakes {
    std::mutex meeting;  ///< Held while this rank waits for the others. It guards `count`.
    int count = 0;
  };

  static std::shared_ptr<GroupImpl> create(const std::shared_ptr<Family>& family, Identity identity);
  static void destroy(GroupImpl* core);

  GroupImpl(std::shared_ptr<Family> family, Identity identity,
       std::shared_ptr<store::CoordinatorClient> coordinator);
  ~GroupImpl() = default;

  void connect();
  /// Waits for the members of a subgroup, and returns how many they have made, with this one.
  int meet_members(const Identity& subgroup, const std::vector<int>& members, Seconds timeout,
                   const std::function<void()>& check);
  void adopt(const std::shared_ptr<GroupImpl>& subgroup);
  void close_alone(bool drain);
  /// Ends the calls, the threads and the backend of a group that has failed. Hold `closing_`.
  /// Returns an interrupt, if one came.
  std::exception_ptr release();
  /// Tells the store not to wait for this rank when the others shrink the group.
  void excuse();

  void require_open() const;
  void retire();
  std::shared_ptr<GroupImpl> regroup(store::CoordinatorClient& coordinator, Seconds patience);
  /// These return whether all the survivors are still there.
  bool establish(GroupImpl& successor, store::CoordinatorClient& coordinator);
  bool muster(store::CoordinatorClient& coordinator, Seconds patience,
              const std::optional<Failure>& trouble);

  Gpu check_gpu(const Op& op) const;
  std::shared_ptr<Completion> finished(int sender);
  static void keep_staged(Completion& call, std::shared_ptr<void> staged);
  std::vector<std::shared_ptr<Completion>> start_gpu_messages(std::span<const Op> ops);

  /// Notes whether the program has been told of the group's error.
  template <class Action>
  auto telling(Action action) -> decltype(action()) {
    try {
      return action();
    } catch (...) {
      if (health_.failed()) told_ = true;
      throw;
    }
  }

  ForkGuard fork_guard_;
  std::shared_ptr<Family> family_;
  bool first_ = false;  ///< It was not split from another, nor shrunk from one that was.
  std::shared_ptr<Subgroups> subgroups_ = std::make_shared<Subgroups>();
  std::map<std::string, Namesakes> namesakes_;  ///< The family's mutex guards the map.
  int local_rank_ = 0;
  std::string backend_name_;
  std::atomic<bool> replaced_{false};
  Health health_;
  FlightRecorder recorder_;
  StatusResponder witness_;
  std::shared_ptr<backends::Backend> backend_;
  std::optional<Sequencer> sequencer_;
  std::optional<ProgressEngine> progress_;
  std::optional<GpuQueue> gpu_;

  std::atomic<bool> told_{false};
  std::atomic<bool> failed_after_return_{false};  ///< A GPU call failed after it had returned.
  std::atomic<bool> closed_{false};
  std::mutex closing_;
  bool released_ = false;
  bool left_family_ = false;
  std::atomic<bool> excused_{false};

  std::mutex shrinking_;  ///< It guards these two.
  std::uint32_t rounds_ = 0;
  std::vector<int> survivors_;
};

}  // namespace rankwise::group
