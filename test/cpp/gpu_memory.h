#pragma once

// Streams and arrays for the GPU tests, on the CUDA driver or its double.

#include <cuda.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "rankwise/buffer.h"

namespace rankwise::test {

inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

/// Makes the GPU of that local rank current on this thread.
class GpuContext {
 public:
  explicit GpuContext(int local_rank) {
    int count = 0;
    check(cuInit(0));
    check(cuDeviceGetCount(&count));
    check(cuDevicePrimaryCtxRetain(&context_, local_rank % count));
    check(cuCtxPushCurrent(context_));
  }
  ~GpuContext() { cuCtxPopCurrent(&context_); }
  GpuContext(const GpuContext&) = delete;
  GpuContext& operator=(const GpuContext&) = delete;

 private:
  CUcontext context_ = nullptr;
};

class GpuStream {
 public:
  GpuStream() {
    check(cuCtxGetDevice(&device_));
    check(cuStreamCreateWithPriority(&handle_, CU_STREAM_NON_BLOCKING, 0));
  }
  ~GpuStream() { cuStreamDestroy(handle_); }
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;

  int device() const { return device_; }
  CUstream handle() const { return handle_; }

 private:
  CUdevice device_ = 0;
  CUstream handle_ = nullptr;
};

/// Floats on the GPU, which are written and read in the order of one stream.
class Floats {
 public:
  Floats(const GpuStream& stream, std::size_t count) : stream_(stream), count_(count) {
    check(cuMemAllocAsync(&memory_, bytes(), stream.handle()));
    check(cuMemHostAlloc(reinterpret_cast<void**>(&pinned_), bytes(), 0));
  }
  ~Floats() {
    cuMemFreeAsync(memory_, stream_.handle());
    cuStreamSynchronize(stream_.handle());
    cuMemFreeHost(pinned_);
  }
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;

  Buffer buffer() const {
    return Buffer(reinterpret_cast<void*>(memory_), count_, DType::Float32)
        .on_gpu(stream_.device(), stream_.handle());
  }

  /// These return buffer().
  Buffer fill(float value) { return write(std::vector(count_, value)); }
  Buffer write(const std::vector<float>& values) {
    check(cuStreamSynchronize(stream_.handle()));  // An earlier copy may still need `pinned_`.
    std::ranges::copy(values, pinned_);
    check(cuMemcpyAsync(memory_, pinned_address(), bytes(), stream_.handle()));
    return buffer();
  }

  std::vector<float> read() {
    check(cuMemcpyAsync(pinned_address(), memory_, bytes(), stream_.handle()));
    check(cuStreamSynchronize(stream_.handle()));
    return {pinned_, pinned_ + count_};
  }
  float last() { return read().back(); }

 private:
  std::size_t bytes() const { return count_ * sizeof(float); }
  CUdeviceptr pinned_address() const { return reinterpret_cast<CUdeviceptr>(pinned_); }

  const GpuStream& stream_;
  std::size_t count_;
  CUdeviceptr memory_ = 0;
  float* pinned_ = nullptr;
};

}  // namespace rankwise::test
