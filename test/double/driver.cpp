// The part of the CUDA driver that the library and the tests use.
//
// Besides a function's name, double_inject takes "devices", for their number.

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <future>
#include <utility>

#include "machine.h"

using fake::require;
using fake::Stream;

struct CUevent_st {
  std::shared_future<void> passed;
  std::shared_ptr<fake::Graph> graph;  ///< If it was last recorded in a capture.
  Stream* stream = nullptr;
};

struct CUgraph_st {
  std::vector<fake::Task> tasks;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

std::atomic<int> captures{0};
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/// What every call that needs a context starts with.
CUresult begin(const char* name) {
  fake::pass_context_lock(fake::current_device());
  return static_cast<CUresult>(fake::injected(name));
}

CUresult begin_unsafe(const char* name) {
  require(captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
          "during a capture, no thread waits or allocates unless its mode is relaxed");
  return begin(name);
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

template <class Result, class Value>
CUresult give(Result* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, fake::Task task) {
  fake::pass_context_lock(fake::current_device());
  Stream::of(stream).enqueue(std::move(task));
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return CUDA_ERROR_NO_DEVICE;
  return static_cast<CUresult>(fake::injected("cuInit"));
}
CUresult cuGetErrorName(CUresult /*error*/, const char** name) {
  return give(name, "AN_INJECTED_ERROR");
}
CUresult cuDeviceGetCount(int* count) {
  static const int chosen = fake::injected("devices");
  return give(count, chosen != 0 ? chosen : fake::kMaxDevices);
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return give(uuid, CUuuid{{static_cast<char>(device)}});
}
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, fake::current_device()); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, reinterpret_cast<CUcontext>(std::intptr_t{device} + 1));
}

CUresult cuCtxPushCurrent(CUcontext context) {
  fake::context_stack().push_back(reinterpret_cast<std::intptr_t>(context) - 1);
  fake::pass_context_lock(fake::current_device());
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  cuDevicePrimaryCtxRetain(context, fake::current_device());
  fake::context_stack().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  require(flags == CU_STREAM_NON_BLOCKING, "the double has non-blocking streams only");
  fake::current_device();
  return give(stream, reinterpret_cast<CUstream>(new Stream()));
}

CUresult cuStreamDestroy(CUstream stream) {
  Stream* const gone = &Stream::of(stream);
  // It does not wait for the stream's work.
  return enqueue(stream, [gone] { std::thread([gone] { delete gone; }).detach(); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, Stream::of(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                 : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamSynchronize(CUstream stream) {
  if (const CUresult error = begin_unsafe(__func__)) return error;
  Stream::of(stream).synchronize();
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return enqueue(stream, [=] { function(argument); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  if (const CUresult error = begin(__func__)) return error;
  return give(event, new CUevent_st());
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (const CUresult error = begin(__func__)) return error;
  Stream& recorder = Stream::of(stream);
  const auto promise = std::make_shared<std::promise<void>>();
  *event = {promise->get_future(), recorder.capture, &recorder};
  return recorder.capture ? CUDA_SUCCESS : enqueue(stream, [promise] { promise->set_value(); });
}

CUresult cuEventQuery(CUevent event) {
  if (const CUresult error = begin_unsafe(__func__)) return error;
  require(!event->graph, "an event of a capture is not queried");
  const bool passed = event->passed.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return passed ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  Stream& waiter = Stream::of(stream);
  const std::shared_ptr<fake::Graph>& graph = event->graph;
  if (!graph) {
    require(!waiter.capture, "a capture waits only for its own events");
    return enqueue(stream, [passed = event->passed] { passed.wait(); });
  }
  require(graph->origin != nullptr, "an event of a capture is not used after it");
  waiter.capture = graph;
  graph->members.insert(&waiter);
  if (&waiter == graph->origin) graph->unjoined.erase(event->stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  Stream& origin = Stream::of(stream);
  origin.capture = std::make_shared<fake::Graph>(fake::Graph{&origin, {}, {&origin}, {}});
  ++captures;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const std::shared_ptr<fake::Graph> captured = Stream::of(stream).capture;
  require(captured->unjoined.empty(), "every stream rejoins a capture before it ends");
  for (Stream* member : captured->members) member->capture = nullptr;
  captured->origin = nullptr;
  --captures;
  return give(graph, new CUgraph_st{std::exchange(captured->tasks, {})});
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return give(made, new CUgraphExec_st{*graph});
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  for (const fake::Task& task : graph->tasks) enqueue(stream, task);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  if (const CUresult error = begin(__func__)) return error;
  if (bytes == 0) return CUDA_SUCCESS;
  return enqueue(stream, [=] {
    std::memcpy(fake::resolve(pointer(to), bytes), fake::resolve(pointer(from), bytes), bytes);
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t bytes, CUstream /*stream*/) {
  if (const CUresult error = begin(__func__)) return error;
  return give(address, reinterpret_cast<CUdeviceptr>(fake::allocate(bytes, false)));
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  // A graph keeps its memory from launch to launch.
  if (Stream::of(stream).capture) return CUDA_SUCCESS;
  return enqueue(stream, [address] { fake::release(pointer(address)); });
}

CUresult cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  if (const CUresult error = begin_unsafe(__func__)) return error;
  return give(address, fake::allocate(bytes, true));
}

CUresult cuMemFreeHost(void* address) {
  fake::drain_device();
  fake::release(address);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
