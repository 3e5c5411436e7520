#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/interface/gpu_backend.h"
#include "group/gpu/device_thread.h"
#include "group/group_context.h"

namespace rankwise::group {

/// Owns an IdleCommunicator, from which the GPUs of other groups are connected. Its calls run on
/// another thread, so that a failure or an interrupt ends the wait for them.
class GpuOrigin {
 public:
  GpuOrigin(gpu::Device& device, std::shared_ptr<backends::IdleCommunicator> communicator)
      : device_(device), communicator_(std::move(communicator)) {}
  ~GpuOrigin() { abort(); }
  GpuOrigin(const GpuOrigin&) = delete;
  GpuOrigin& operator=(const GpuOrigin&) = delete;

  const std::shared_ptr<backends::IdleCommunicator>& communicator() const { return communicator_; }
  /// Leaves the communicator's end to whoever else holds it.
  void disown() { is_owner_ = false; }

  /// These are as in IdleCommunicator. They throw once the group has failed, or at its timeout.
  std::shared_ptr<GpuOrigin> split(int color, int key, GroupContext& context);
  std::string make_grow_id(GroupContext& context);

 private:
  template <class Task>
  auto run(GroupContext& context, Task task);
  void abort() noexcept;

  gpu::Device& device_;
  std::shared_ptr<backends::IdleCommunicator> communicator_;
  std::atomic<bool> is_owner_{true};
};

/// What a new group is made from, if it connects its GPUs as it is made.
struct GpuAncestry {
  backends::GpuJoin::Way way = backends::GpuJoin::Afresh;
  std::shared_ptr<GpuOrigin> origin{};  ///< It is null for a newcomer, and if there is none to use.
  std::vector<int> old_ranks{};         ///< The global ranks of the group that shrinks or grows.
  bool keeps_origin = false;            ///< Whether the new group is to have one of its own.
};

}  // namespace rankwise::group
