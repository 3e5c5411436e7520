#include "group/gpu/gpu_origin.h"

#include "base/deadline.h"

namespace rankwise::group {

template <class Task>
auto GpuOrigin::run(GroupContext& context, Task task) {
  auto result = DeviceThread("rankwise-origin", device_).submit(std::move(task));
  Stall stall;
  const auto delay = [] {
    return Failure{Failure::Timeout, "NCCL to derive a communicator. NCCL_DEBUG=INFO may say why."};
  };
  try {
    spin_until([&] { return is_ready(result); },
               [&] {
                 context.errors.check_wait();
                 context.stalls.check_timeout(stall, {}, delay);
               });
    return result.get();
  } catch (...) {
    abort();
    throw;
  }
}

std::shared_ptr<GpuOrigin> GpuOrigin::split(int color, int key, GroupContext& context) {
  return run(context, [&device = device_, whole = communicator_, color, key] {
    auto part = whole->split(color, key);
    return part ? std::make_shared<GpuOrigin>(device, std::move(part)) : nullptr;
  });
}

std::string GpuOrigin::make_grow_id(GroupContext& context) {
  return run(context, [whole = communicator_] { return whole->make_grow_id(); });
}

void GpuOrigin::abort() noexcept try {
  // NCCL frees memory here, which waits for the GPU, and another group may be keeping that busy.
  constexpr Seconds kTimeToAbort{2};
  if (!is_owner_.exchange(false)) return;
  DeviceThread("rankwise-origin", device_)
      .submit([communicator = communicator_] { communicator->abort(); })
      .wait_for(kTimeToAbort);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): without a thread it is leaked.
}

}  // namespace rankwise::group
