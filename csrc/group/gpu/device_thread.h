#pragma once

#include <functional>
#include <future>
#include <memory>

#include "gpu/device.h"

namespace rankwise::group {

/// Runs tasks in order, with a GPU current, for a thread that must not block in CUDA or NCCL. Its
/// thread exists only while tasks keep coming. A task can block for ever, so nobody waits for the
/// thread to end, and a task must own all that it uses.
class DeviceThread {
 public:
  DeviceThread(const char* name, gpu::Device& device);

  template <class Task>
  auto submit(Task task) {
    auto in_scope = [&device = device_, task = std::move(task)]() mutable {
      const Task owned = std::move(task);  // The future must not keep alive what the task owns.
      const gpu::Device::Scope scope(device);
      return owned();
    };
    using Packaged = std::packaged_task<std::invoke_result_t<Task>()>;
    const auto packaged = std::make_shared<Packaged>(std::move(in_scope));
    auto result = packaged->get_future();
    push([packaged] { (*packaged)(); });
    return result;
  }

 private:
  struct Queue;

  void push(std::function<void()> task);

  const char* name_;
  gpu::Device& device_;
  std::shared_ptr<Queue> queue_;
};

template <class Future>
bool is_ready(const Future& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace rankwise::group
