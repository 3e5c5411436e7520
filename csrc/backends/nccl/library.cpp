#include "backends/nccl/library.h"

#include <fmt/format.h>

namespace rankwise::backends::nccl {
namespace {

constexpr const char* kName = "libnccl.so.2";
/// Earlier versions keep the state of a non-blocking call in its thread. An abort from another
/// thread misses it, and the thread's next communicator can crash on it.
constexpr int kOldestVersion = NCCL_VERSION(2, 27, 0);

using GetVersion = decltype(&ncclGetVersion);

int version_of(GetVersion get_version) {
  int version = 0;
  get_version(&version);
  return version;
}

std::string describe_library(GetVersion get_version) {
  const int version = version_of(get_version);
  const int per_major = version < 10000 ? 1000 : 10000;  // The code changed with 2.9.
  Dl_info file{};
  dladdr(reinterpret_cast<void*>(get_version), &file);
  return fmt::format("NCCL {}.{}.{} ({})", version / per_major, version % per_major / 100,
                     version % 100, file.dli_fname);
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
  const GetVersion get_version = gpu::Symbol{library, "ncclGetVersion"};
  if (version_of(get_version) < kOldestVersion) {
    throw Error(fmt::format(
        "{} is too old to be aborted safely; rankwise needs 2.27 or later. Upgrade libnccl2, or "
        "the wheel nvidia-nccl-cu13 or -cu12, which PyTorch has from 2.8 on. The backend shm+tcp "
        "needs no NCCL, and copies GPU arrays through host memory.",
        describe_library(get_version)));
  }
  if (version_of(get_version) < NCCL_VERSION(2, 29, 0)) return {library, nullptr, nullptr};
  return {library, gpu::Symbol{library, "ncclCommGetUniqueId"},
          gpu::Symbol{library, "ncclCommGrow"}};
}

}  // namespace

const Library& Library::get(std::string_view path) {
  static const Library nccl = load(std::string(path));
  return nccl;
}

std::string Library::describe() const { return describe_library(ncclGetVersion); }

bool Library::check(ncclResult_t result) const {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const std::string_view details = ncclGetLastError(nullptr);
  throw Error(fmt::format("NCCL reports: {}{}{}", ncclGetErrorString(result),
                          details.empty() ? "" : ". ", details));
}

}  // namespace rankwise::backends::nccl
