// Stands in for cuda.cpp in a build without CUDA's headers.

#include "gpu/device.h"
#include "rankwise/error.h"

namespace rankwise::gpu {

int count_devices() {
  throw Error(
      "this rankwise was built without GPU support. Build it again where cuda.h and nccl.h can be "
      "found, with RANKWISE_NCCL=ON to make sure of it.");
}

Device& device(int /*index*/) {
  count_devices();
  __builtin_unreachable();
}

}  // namespace rankwise::gpu
