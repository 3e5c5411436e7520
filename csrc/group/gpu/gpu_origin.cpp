#include "group/gpu/gpu_origin.h"

#include "base/deadline.h"

namespace rankwise::group {

template <class Task>
auto GpuOrigin::run(ErrorState& errors, Task task) {
  auto result = DeviceThread("rankwise-origin", device_).submit(std::move(task));
  try {
    spin_until([&] { return is_ready(result); }, [&] { errors.check_wait(); });
    return result.get();
  } catch (...) {
    abort();
    throw;
  }
}

std::shared_ptr<GpuOrigin> GpuOrigin::split(int color, int key, ErrorState& errors) {
  return run(errors, [&device = device_, whole = communicator_, color, key] {
    auto part = whole->split(color, key);
    return part ? std::make_shared<GpuOrigin>(device, std::move(part)) : nullptr;
  });
}

std::string GpuOrigin::make_grow_id(ErrorState& errors) {
  return run(errors, [whole = communicator_] { return whole->make_grow_id(); });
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
