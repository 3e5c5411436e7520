#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "group/gpu/gpu_origin.h"
#include "group/gpu/watchdog.h"

namespace rankwise::group {

/// A GpuBackend, with its own stream and the Watchdog that follows its calls. One thread at a time
/// uses it, with the GPU current.
///
/// A launch runs on the caller's thread, unless it may wait for a peer to connect. Then another
/// thread makes it, so that the caller can be interrupted, and an async call can return.
class GpuCommunicator : public std::enable_shared_from_this<GpuCommunicator> {
 public:
  /// An async call waits this long for its peers before it returns without them. Calls on different
  /// groups then keep their order on the GPU, which NCCL needs, unless a peer is very late.
  static constexpr Seconds kAsyncPatience{1};

  GpuCommunicator(GroupContext& context, gpu::Device& device,
                  std::shared_ptr<backends::GpuBackend> backend)
      : context_(context), device_(device), backend_(std::move(backend)) {}

  gpu::Device& device() const { return device_; }
  backends::GpuBackend& backend() const { return *backend_; }
  Watchdog& watchdog() const { return *watchdog_; }

  /// `members` are ranks of the group, ascending. With `connect_pairs`, no message will have to
  /// wait for a connection. It fills in the rank and the size of `how`. Returns the origin that is
  /// kept, if any.
  std::shared_ptr<GpuOrigin> join(const std::vector<int>& members, backends::GpuJoin how,
                                  bool connect_pairs, Seconds timeout);

  /// Has the watchdog follow the work, and runs `steps`, which launch it. If they throw, the group
  /// fails, and the GPU lets go of the buffers before the exception goes on.
  template <class Steps>
  void submit(const GpuWorkPtr& work, Steps steps) {
    watchdog_->add(work);
    try {
      steps();
    } catch (...) {
      fail(*work);
    }
    if (context_.errors.failed()) raise_failure();
  }

  /// The work must own the lists of parts that the call points to.
  void launch(const GpuWorkPtr& work, const Collective& call);
  void launch(const GpuWorkPtr& work, std::vector<backends::GpuMessage> messages);

 private:
  template <class Launch>
  void between_events(GpuWork& work, Launch launch);
  void launch_now(GpuWork& work, Collective call);
  void connect_all_pairs();
  [[noreturn]] void fail(GpuWork& work);
  [[noreturn]] void raise_failure();

  GroupContext& context_;  ///< The launch thread does not use it, since it may outlive the group.
  gpu::Device& device_;
  std::shared_ptr<backends::GpuBackend> backend_;
  std::shared_ptr<Watchdog> watchdog_ = Watchdog::start(context_, device_, backend_);
  gpu::Owned side_;
  std::vector<int> members_;
  int rank_ = 0;  ///< Among the members.

  DeviceThread launch_thread_{"rankwise-launch", device_};
  std::future<void> last_launch_;  ///< It is valid until the launch thread is known to be idle.
};

}  // namespace rankwise::group
