#pragma once

#include <cuda.h>

#include "gpu/symbols.h"

namespace rankwise::gpu {

/// The CUDA driver's functions. Unlike the runtime's, they are the same library for every framework
/// and toolkit version.
struct Driver {
  /// Loads and starts the driver once. Throws Error if there is none, or it finds no GPU.
  static const Driver& get();

  /// Throws Error, naming `action`, unless the result is a success.
  void check(CUresult result, const char* action) const {
    if (result != CUDA_SUCCESS) fail(result, action);
  }
  [[noreturn]] void fail(CUresult result, const char* action) const;

  void* library;
  RANKWISE_FUNCTION(cuInit);
  RANKWISE_FUNCTION(cuGetErrorName);
  RANKWISE_FUNCTION(cuDeviceGetCount);
  RANKWISE_FUNCTION(cuDeviceGet);
  RANKWISE_FUNCTION(cuDeviceGetUuid);
  RANKWISE_FUNCTION(cuDevicePrimaryCtxRetain);
  RANKWISE_FUNCTION(cuCtxPushCurrent);
  RANKWISE_FUNCTION(cuCtxPopCurrent);
  RANKWISE_FUNCTION(cuCtxGetStreamPriorityRange);
  RANKWISE_FUNCTION(cuThreadExchangeStreamCaptureMode);
  RANKWISE_FUNCTION(cuStreamCreateWithPriority);
  RANKWISE_FUNCTION(cuStreamDestroy);
  RANKWISE_FUNCTION(cuStreamIsCapturing);
  RANKWISE_FUNCTION(cuStreamSynchronize);
  RANKWISE_FUNCTION(cuStreamWaitEvent);
  RANKWISE_FUNCTION(cuEventCreate);
  RANKWISE_FUNCTION(cuEventRecord);
  RANKWISE_FUNCTION(cuEventQuery);
  RANKWISE_FUNCTION(cuMemcpyAsync);
  RANKWISE_FUNCTION(cuMemAllocAsync);
  RANKWISE_FUNCTION(cuMemFreeAsync);
  RANKWISE_FUNCTION(cuMemHostAlloc);
  RANKWISE_FUNCTION(cuMemFreeHost);
};

}  // namespace rankwise::gpu
