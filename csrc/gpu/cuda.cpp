// A Device on the CUDA driver.

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

#include "gpu/device.h"
#include "gpu/driver.h"

namespace rankwise::gpu {
namespace {

/// Pinning is slow, and unpinning waits for the whole GPU, so pinned memory is kept for later
/// calls. It is given back only if more than this is spare, and none of it fits a call.
constexpr std::size_t kMaxSparePinnedBytes = std::size_t{1} << 30;

/// Rounds up by at most an eighth, so that calls of similar sizes share their memory.
std::size_t pinned_size(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 8, 4096);
  return (std::max<std::size_t>(bytes, 1) + step - 1) / step * step;
}

CUstream as_stream(Stream stream) { return static_cast<CUstream>(stream); }
CUevent as_event(const Owned& event) { return static_cast<CUevent>(event.get()); }
CUdeviceptr as_address(const void* memory) { return reinterpret_cast<CUdeviceptr>(memory); }

class Cuda final : public Device {
 public:
  explicit Cuda(int index) : index_(index) {
    CUdevice device = 0;
    cu_.check(cu_.cuDeviceGet(&device, index), "find the GPU");
    cu_.check(cu_.cuDeviceGetUuid(&uuid_, device), "find the GPU");
    cu_.check(cu_.cuDevicePrimaryCtxRetain(&context_, device), "open the GPU");
  }

  int index() const override { return index_; }
  std::string uuid() const override { return {uuid_.bytes, sizeof uuid_.bytes}; }

  Owned make_stream() override {
    int least = 0;
    int greatest = 0;
    CUstream stream = nullptr;
    cu_.check(cu_.cuCtxGetStreamPriorityRange(&least, &greatest), "make a stream");
    cu_.check(cu_.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, greatest),
              "make a stream");
    return own<&Cuda::destroy_stream>(stream);
  }

  bool is_capturing(Stream stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cu_.check(cu_.cuStreamIsCapturing(as_stream(stream), &status), "use the stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  void synchronize(Stream stream) override {
    cu_.check(cu_.cuStreamSynchronize(as_stream(stream)), "finish a stream's work");
  }

  Owned mark(Stream stream) override {
    auto* event = static_cast<CUevent>(take_spare(0));
    if (event == nullptr) {
      cu_.check(cu_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event");
    }
    Owned owned = own<&Cuda::keep>(event);
    cu_.check(cu_.cuEventRecord(event, as_stream(stream)), "record an event");
    return owned;
  }

  bool passed(const Owned& event) override {
    const CUresult result = cu_.cuEventQuery(as_event(event));
    if (result != CUDA_ERROR_NOT_READY) cu_.check(result, "finish a stream's work");
    return result == CUDA_SUCCESS;
  }

  void follow(Stream stream, const Owned& event) override {
    cu_.check(cu_.cuStreamWaitEvent(as_stream(stream), as_event(event), 0), "order two streams");
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    cu_.check(cu_.cuMemcpyAsync(as_address(to), as_address(from), bytes, as_stream(stream)),
              "copy");
  }

  void* allocate(std::size_t bytes, Stream stream) override {
    CUdeviceptr memory = 0;
    cu_.check(cu_.cuMemAllocAsync(&memory, bytes, as_stream(stream)), "allocate");
    return reinterpret_cast<void*>(memory);
  }

  void free(void* memory, Stream stream) override {
    cu_.check(cu_.cuMemFreeAsync(as_address(memory), as_stream(stream)), "free memory");
  }

  Owned pin(std::size_t bytes) override {
    bytes = pinned_size(bytes);
    void* memory = take_spare(bytes);
    if (memory == nullptr) {
      for (void* unused : take_excess()) cu_.check(cu_.cuMemFreeHost(unused), "unpin host memory");
      cu_.check(cu_.cuMemHostAlloc(&memory, bytes, 0), "pin host memory");
    }
    return own<&Cuda::keep>(memory, bytes);
  }

 private:
  int enter() override {
    cu_.check(cu_.cuCtxPushCurrent(context_), "use the GPU");
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cu_.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
  }

  void leave(int saved) noexcept override {
    auto mode = static_cast<CUstreamCaptureMode>(saved);
    cu_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext ours = nullptr;
    cu_.cuCtxPopCurrent(&ours);
  }

  template <void (Cuda::*GiveBack)(void*, std::size_t)>
  Owned own(void* handle, std::size_t bytes = 0) {
    const auto give_back = [](Device& self, void* gone, std::size_t size) {
      (static_cast<Cuda&>(self).*GiveBack)(gone, size);
    };
    return {handle, {this, give_back, bytes}};
  }

  /// It may run outside a Scope, or after the driver has shut down.
  void destroy_stream(void* stream, std::size_t /*bytes*/) try {
    const Scope scope(*this);
    cu_.cuStreamDestroy(as_stream(stream));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }

  void keep(void* handle, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    spare_bytes_ += bytes;
    spare_[bytes].push_back(handle);
  }

  /// Takes the largest spare blocks, until the rest is within the limit.
  std::vector<void*> take_excess() {
    const std::lock_guard lock(mutex_);
    std::vector<void*> excess;
    while (spare_bytes_ > kMaxSparePinnedBytes) {
      const auto largest = spare_.extract(std::prev(spare_.end()));
      spare_bytes_ -= largest.key() * largest.mapped().size();
      excess.insert(excess.end(), largest.mapped().begin(), largest.mapped().end());
    }
    return excess;
  }

  void* take_spare(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    std::vector<void*>& spare = spare_[bytes];
    if (spare.empty()) return nullptr;
    void* const handle = spare.back();
    spare.pop_back();
    spare_bytes_ -= bytes;
    return handle;
  }

  const Driver& cu_ = Driver::get();
  int index_;
  CUuuid uuid_{};
  CUcontext context_ = nullptr;

  std::mutex mutex_;
  std::map<std::size_t, std::vector<void*>> spare_;  ///< Pinned memory by size, and events at 0.
  std::size_t spare_bytes_ = 0;
};

}  // namespace

int count_devices() {
  const Driver& cu = Driver::get();
  int count = 0;
  cu.check(cu.cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0) throw Error("the NVIDIA driver finds no GPU");
  return count;
}

Device& device(int index) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Cuda>();  // Groups may outlive the statics.
  if (const int count = count_devices(); index >= count) {
    throw Error(fmt::format("there is no cuda:{}; this process sees {} GPU{}", index, count,
                            count == 1 ? "" : "s"));
  }
  const std::lock_guard lock(mutex);
  return devices.try_emplace(index, index).first->second;
}

}  // namespace rankwise::gpu
