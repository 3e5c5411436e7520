#pragma once

#include <memory>
#include <string>

#include "backends/interface/gpu_backend.h"

namespace rankwise::backends::nccl {

/// Uses the NCCL that the process has loaded, or else `path` if that is not empty, or else the
/// system's. Throws an Error that says what is missing if there is no NCCL or no GPU.
std::unique_ptr<GpuBackend> make_backend(const std::string& path);

/// Such as "NCCL 2.28.9 (/usr/lib/libnccl.so.2)". It loads NCCL, and throws, as make_backend does.
std::string describe(const std::string& path);

}  // namespace rankwise::backends::nccl
