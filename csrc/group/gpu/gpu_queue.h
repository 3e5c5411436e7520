#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "group/gpu/watchdog.h"
#include "group/job_context.h"
#include "group/p2p/progress_engine.h"
#include "group/sequencer.h"

namespace rankwise::group {

/// Puts a group's valid calls on GPU streams, on the caller's thread and in the order of the calls.
/// It hands each to the Sequencer or the ProgressEngine to be compared, and to the Watchdog to be
/// followed. `on_side_stream` asks for the group's own stream instead of the caller's.
class GpuQueue {
 public:
  /// `owner` keeps the GpuQueue alive.
  GpuQueue(std::weak_ptr<void> owner, JobContext& job, GroupContext& context, Sequencer& sequencer,
           ProgressEngine& progress)
      : owner_(std::move(owner)),
        job_(job),
        context_(context),
        sequencer_(sequencer),
        progress_(progress) {}

  /// Collective. Otherwise the first call does it.
  void connect();

  /// The GPU, once a call or connect() has needed it.
  std::optional<int> device() const;

  std::shared_ptr<Completion> collective(const Op& op, backends::Signature signature, Gpu where,
                                         bool on_side_stream);
  std::vector<std::shared_ptr<Completion>> messages(std::span<const Op> ops, Gpu where,
                                                    bool on_side_stream);

  /// Before closing: waits for the calls that have returned, and with `patient` for all
  /// collectives. Without it, it waits only a few seconds.
  void drain(bool patient);

  /// Waits for the watchdog to end the calls. The group must have failed or closed.
  void stop();

  /// Whether a call has failed whose output the program may have used.
  bool failed_after_return() const;
  /// For the exit of the process: drains as above, and returns the error of such a call, or of one
  /// that has not finished, unless the program has been given it.
  std::optional<Failure> unreported_failure();

 private:
  /// Takes the queue, and loads the backend.
  std::unique_lock<std::mutex> enter();
  void require_usable(const Op& op, Gpu where);
  void join(Seconds timeout);
  /// `start_check` starts the comparison, and `launch` gives the work to the backend.
  void submit(const GpuWorkPtr& work, const std::function<void()>& start_check,
              const std::function<void(gpu::Stream)>& launch);
  void launch_even(const Op& op, const backends::Signature& signature, gpu::Stream stream);
  void launch_uneven(const Op& op, const GpuWork& work, std::span<const backends::Bytes> outputs,
                     gpu::Stream stream);
  std::vector<backends::Bytes> allocate_outputs(const Op& op, const GpuWork& work);
  void await_backend();
  std::shared_ptr<Watchdog> watchdog() const;

  std::weak_ptr<void> owner_;
  JobContext& job_;
  GroupContext& context_;
  Sequencer& sequencer_;
  ProgressEngine& progress_;

  std::mutex queue_;  ///< Held through a call. It guards these three.
  gpu::Device* device_ = nullptr;
  std::shared_ptr<backends::GpuBackend> backend_;
  gpu::Owned side_;

  mutable std::mutex mutex_;  ///< Writing these takes both locks.
  std::shared_ptr<Watchdog> watchdog_;
  std::optional<int> index_;
};

}  // namespace rankwise::group
