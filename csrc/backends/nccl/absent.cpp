// Stands in for the backend in a build without NCCL's headers.

#include "backends/nccl/backend.h"
#include "gpu/device.h"

namespace rankwise::backends::nccl {

std::unique_ptr<GpuBackend> make_backend(const std::string& /*path*/) {
  gpu::count_devices();  // This build's version of it always throws.
  return nullptr;
}

std::string describe(const std::string& path) {
  make_backend(path);
  return {};
}

}  // namespace rankwise::backends::nccl
