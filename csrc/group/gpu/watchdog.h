#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "backends/interface/gpu_backend.h"
#include "group/gpu/device_thread.h"
#include "group/gpu/gpu_work.h"
#include "group/group_context.h"

namespace rankwise::group {

/// A thread that follows a group's calls on the GPU. It completes them in order, and fails the
/// group for a timeout or an error of the backend. Once the group has failed or closed, it ends the
/// backend.
///
/// A CUDA call can wait for a kernel that only an abort would end, so this thread makes none.
/// Another one queries the events for it.
///
/// A GPU can stay busy for ever, so the thread may outlive its group. After await_end() it no
/// longer uses the GroupContext.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  static std::shared_ptr<Watchdog> start(GroupContext& context, gpu::Device& device,
                                         std::shared_ptr<backends::GpuBackend> backend);

  Watchdog(GroupContext& context, gpu::Device& device,
           std::shared_ptr<backends::GpuBackend> backend)
      : context_(context), device_(device), backend_(std::move(backend)) {}

  /// Throws if the group has failed.
  void add(GpuWorkPtr work);

  /// The calls that are not done, oldest first.
  std::deque<GpuWorkPtr> in_flight() const;

  /// A graph has captured a call. Its replays cannot be followed, so from now on any failure of the
  /// group may have spoilt one.
  void note_captured() { captured_ = true; }

  /// Whether a call has failed whose output the program may have used.
  bool failed_after_return() const { return failed_after_return_; }

  /// Whether the ranks have connected their GPUs. Until then the set-up enforces the timeout, since
  /// it knows which ranks are missing.
  bool joined() const { return joined_; }
  void note_joined() { joined_ = true; }

  /// The group is about to close, and has not failed.
  void expect_close() { orderly_ = true; }

  /// The group must have failed. Gives the GPU a few seconds to let go of the calls.
  void await_end();

  /// Fails the group for the Error being handled, which came from the GPU or its backend.
  const Failure& fail_for_gpu();

 private:
  /// How far the GPU has got with the oldest calls.
  struct Progress {
    std::size_t finished = 0;
    bool has_reached_next = false;
  };

  static Progress query_events(gpu::Device& device, std::span<const GpuWorkPtr> calls);

  void run();
  /// Reports no progress while CUDA does not answer.
  Progress poll_gpu();
  /// Completes the calls that have succeeded. Returns whether there were any.
  bool advance();
  /// Fails the group if the peer of one of the messages has left.
  void check_envelopes(const GpuWork& work);
  Failure report_delay(const GpuWork& work) const;
  /// Returns the calls that were in flight.
  std::deque<GpuWorkPtr> give_up();
  void end(const std::deque<GpuWorkPtr>& dropped, const Failure& failure);
  void await_peer_notification();
  template <class Change>
  void announce(Change change);

  GroupContext& context_;
  gpu::Device& device_;
  std::shared_ptr<backends::GpuBackend> backend_;
  std::weak_ptr<coordinator::CoordinatorClient> coordinator_ = context_.client.coordinator();
  DeviceThread query_thread_{"rankwise-events", device_};
  std::future<Progress> query_;
  Clock::time_point last_poll_ = Clock::now();
  Stall stall_;  ///< The wait for the oldest call.
  std::atomic<bool> joined_{false};
  std::atomic<bool> orderly_{false};
  std::atomic<bool> captured_{false};
  std::atomic<bool> failed_after_return_{false};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<GpuWorkPtr> in_flight_;
  bool idle_ = false;  ///< Whether a new call must wake the thread.
  bool given_up_ = false;
  int running_ = 2;  ///< It counts this thread and the one that ends the dropped calls.
};

}  // namespace rankwise::group
