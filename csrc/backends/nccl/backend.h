#pragma once

#include <memory>
#include <string>

#include "backends/interface/gpu_backend.h"

namespace rankwise::backends::nccl {

/// Loads NCCL: a copy that the process has already, or else `path` if that is not empty, or else
/// the system's. Throws Error, saying what is missing, if NCCL or a GPU is.
std::unique_ptr<GpuBackend> make_backend(const std::string& path);

/// Such as "NCCL 2.28.9 (/usr/lib/libnccl.so.2)". It loads NCCL, and throws, as make_backend does.
std::string describe(const std::string& path);

}  // namespace rankwise::backends::nccl
