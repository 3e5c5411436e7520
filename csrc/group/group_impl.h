#pragma once

#include "group/gpu/gpu_queue.h"
#include "group/shrink.h"
#include "group/split.h"

namespace rankwise::group {

/// What a Group handle points to. It owns the group's parts, and decides when they start and end.
class GroupImpl : public std::enable_shared_from_this<GroupImpl> {
 public:
  /// A group only moves forward through these, and may skip some. Whether it has failed is a
  /// separate question, which its ErrorState answers.
  enum class State : std::uint8_t {
    Open,
    Replaced,  ///< shrink() has ended its calls. It still reports its status, and may shrink again.
    ShrinkFailed,       ///< The other ranks no longer wait for this one in shrink().
    ShrinkInterrupted,  ///< The same, but shrink() was interrupted before it ended the calls.
    Closing,  ///< A signal handler or a callback closed it, and could not wait for its calls.
    Closed,
  };

  /// The group gets events from now on, but is usable only after connect().
  static std::shared_ptr<GroupImpl> create(const std::shared_ptr<JobContext>& job,
                                           Identity identity);
  /// Sets up the backend. All the group's ranks must call it.
  void connect(GpuAncestry ancestry = {});
  /// Makes a subgroup close together with the group that this one was first split from.
  void adopt(const std::shared_ptr<GroupImpl>& subgroup);
  bool is_root() const { return is_root_; }

  State state() const { return state_; }
  bool closed() const { return state_ >= State::Closing; }
  /// The one place where the state changes. Returns the state before, and does nothing if that is
  /// not an earlier one.
  State advance(State next);

  /// These do what the methods of Group with the same names describe.
  void drain();
  void close(bool drain);
  /// Finishes the calls that have started, and moves to Replaced.
  void replace();

  const Identity& identity() const { return context.identity(); }
  const std::string& backend_name() const { return backend_name_; }

 private:
  /// The subgroups of a root group, and theirs in turn.
  struct Descendants {
    std::mutex mutex;
    std::vector<std::weak_ptr<GroupImpl>> groups;
  };

  GroupImpl(const std::shared_ptr<JobContext>& owner, Identity identity,
            coordinator::ClientPtr coordinator);
  ~GroupImpl() = default;
  static void destroy(GroupImpl* group);

  void close_alone(bool drain);
  /// Ends the calls, the threads and the backend of a group that has failed. The caller holds
  /// `teardown_`. Returns the interrupt, if one came.
  std::exception_ptr release();

  std::atomic<State> state_{State::Open};
  std::mutex teardown_;
  bool is_root_ = true;
  std::shared_ptr<Descendants> descendants_ = std::make_shared<Descendants>();
  std::string backend_name_;

 public:
  // The parts, in the order of their construction. connect() makes the last four.
  const ForkGuard fork_guard;
  const std::shared_ptr<JobContext> job;
  GroupContext context;
  SubgroupCounters subgroup_counters;
  ShrinkProgress shrink_progress;
  std::shared_ptr<Backend> backend;
  std::optional<Sequencer> sequencer;
  std::optional<ProgressEngine> progress;
  std::optional<GpuQueue> gpu;
};

}  // namespace rankwise::group
