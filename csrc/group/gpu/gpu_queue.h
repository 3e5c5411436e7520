#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "group/gpu/gpu_connector.h"
#include "group/p2p/progress_engine.h"
#include "group/sequencer.h"

namespace rankwise::group {

/// Puts a group's valid calls on GPU streams, in the order of the calls. It hands each to the
/// Sequencer or the ProgressEngine to be compared, and to a GpuCommunicator to be launched.
/// Collectives and messages have one each, so that a receive does not hold up the collectives.
class GpuQueue {
 public:
  /// `owner` keeps the GpuQueue alive.
  GpuQueue(const std::weak_ptr<void>& owner, JobContext& job, GroupContext& context,
           Sequencer& sequencer, ProgressEngine& progress);

  /// Sets up the collectives with all ranks now, which otherwise the first one does. Returns false
  /// if they go through the host.
  bool connect(GpuAncestry ancestry);

  /// What other groups' GPUs can be connected from, or null. It outlasts a failure of the group.
  std::shared_ptr<GpuOrigin> origin() { return collectives_.connector.origin(); }
  std::shared_ptr<GpuOrigin> take_origin() { return collectives_.connector.take_origin(); }

  /// The GPU, once a call or connect() has needed it.
  std::optional<int> device() const;

  /// `on_side_stream` asks for the group's own stream instead of the caller's. These return
  /// nothing if ranks share a GPU, and then the call must go through host memory.
  std::shared_ptr<Completion> collective(const Op& op, Signature signature, Gpu where,
                                         bool on_side_stream);
  std::vector<std::shared_ptr<Completion>> messages(std::span<const Op> ops, Gpu where,
                                                    bool on_side_stream);

  /// Before the group closes, it waits a few seconds for the calls that have returned. With
  /// `unlimited` it waits without a limit, and for all collectives too.
  void drain(bool unlimited);
  /// For a group that will make no more calls. It finishes a set-up that needs this rank.
  void finish_set_up();

  /// Waits for the watchdogs to end the calls. The group must have failed or closed.
  void stop();

  /// Whether a call has failed whose output the program may have used.
  bool failed_after_return() const;
  /// For the exit of the process: drains as above, and returns the error of such a call, or of one
  /// that has not finished, unless the program has been given it.
  std::optional<Failure> unreported_failure();

 private:
  /// The way of one kind of call.
  struct Route {
    GpuConnector connector;
    std::mutex mutex{};  ///< It is held throughout a call, and guards the next member.
    /// The program's first call sets it, even if the connector knew earlier, so that all ranks
    /// treat the same call as the first.
    std::optional<bool> is_direct{};
  };

  std::unique_lock<std::mutex> enter(Route& route);
  /// Refuses a call that the route cannot make. The GPU must be current.
  GpuWorkPtr make_work(const Route& route, const Op& op, Gpu where, bool on_side_stream);
  void allocate_outputs(const Op& op, GpuWork& work);
  std::vector<Watchdog*> watchdogs() const;

  GroupContext& context_;
  Sequencer& sequencer_;
  ProgressEngine& progress_;
  Route collectives_;
  Route messages_;
};

}  // namespace rankwise::group
