#include "gpu/driver.h"

#include <fmt/format.h>

namespace rankwise::gpu {
namespace {

Driver load() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw Error(fmt::format("there is no NVIDIA driver ({})", dlerror()));
  const Driver driver{library};
  const CUresult started = driver.cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE) {
    throw Error("the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  driver.check(started, "start");
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  static const Driver driver = load();
  return driver;
}

void Driver::fail(CUresult result, const char* action) const {
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  throw Error(fmt::format("CUDA cannot {}: {} ({})", action, name != nullptr ? name : "error",
                          static_cast<int>(result)));
}

}  // namespace rankwise::gpu
