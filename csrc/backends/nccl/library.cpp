#include "backends/nccl/library.h"

#include <fmt/core.h>

namespace rankwise::backends::nccl {
namespace {

constexpr const char* kName = "libnccl.so.2";
constexpr int kOldestVersion = NCCL_VERSION(2, 18, 0);

int version_of(const Library& nccl) {
  int version = 0;
  nccl.ncclGetVersion(&version);
  return version;
}

Library load(const std::string& path) {
  // A second copy would bring a second set of kernels, and buffers for them, to the GPU.
  void* library = dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) library = dlopen(path.empty() ? kName : path.c_str(), RTLD_NOW);
  if (library == nullptr) {
    throw Error(
        fmt::format("NCCL is missing ({}). Install libnccl2, or for Python the wheel "
                    "nvidia-nccl-cu13 or -cu12.",
                    dlerror()));
  }
  const Library nccl{library};
  if (version_of(nccl) < kOldestVersion) {
    throw Error(fmt::format("{} is too old; rankwise needs 2.18 or later", nccl.describe()));
  }
  return nccl;
}

}  // namespace

const Library& Library::get(const std::string& path) {
  static const Library nccl = load(path);
  return nccl;
}

std::string Library::describe() const {
  const int version = version_of(*this);
  Dl_info file{};
  dladdr(reinterpret_cast<void*>(ncclGetVersion), &file);
  return fmt::format("NCCL {}.{}.{} ({})", version / 10000, version / 100 % 100, version % 100,
                     file.dli_fname);
}

bool Library::check(ncclResult_t result) const {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const std::string_view details = ncclGetLastError(nullptr);
  throw Error(fmt::format("NCCL reports: {}{}{}", ncclGetErrorString(result),
                          details.empty() ? "" : ". ", details));
}

}  // namespace rankwise::backends::nccl
