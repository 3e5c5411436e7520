#pragma once

// A pretended GPU. Streams are threads, so their work really is deferred. Its addresses fault when
// the host touches them. A broken rule of CUDA or NCCL ends the process, with a message.

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

/// Makes the next use of `what`, a function's name or an event in nccl.cpp, give that error code.
extern "C" void double_inject(const char* what, int code);
/// Returns how often this process has made a communicator by the function `what`.
extern "C" int double_count(const char* what);

/// As the first launch of a kernel does, it waits for all the work on the current GPU, and keeps
/// every other thread out of the driver meanwhile.
extern "C" void double_load_module();

/// Frees pinned memory without the wait of cuMemFreeHost, as a framework's pool does.
extern "C" void double_release(void* address);

namespace fake {

using Task = std::function<void()>;

void require(bool holds, const char* rule);

void count(const std::string& what);

/// The code that was injected for `what`, once. Otherwise 0.
int injected(const std::string& what);

void* allocate(std::size_t bytes, bool pinned);
void release(void* address);
/// The host's view of GPU or pinned memory, which must be allocated.
std::byte* resolve(const void* address, std::size_t bytes);

class Stream;

struct Graph {
  Stream* origin = nullptr;
  std::vector<Task> tasks;  ///< In the order captured, which respects every dependency.
  std::set<Stream*> members;
  std::set<Stream*> unjoined;
};

class Stream {
 public:
  /// From a CUstream, which may be one of the default ones.
  static Stream& of(void* handle);

  Stream() : thread_([this] { run(); }) {}
  ~Stream();

  /// Goes into the graph, if the stream is being captured. It blocks while the stream is full.
  void enqueue(Task task);
  void synchronize();

  std::shared_ptr<Graph> capture;

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<int, Task>> tasks_;  ///< Each with its device.
  bool stopping_ = false;
  std::thread thread_;
};

/// The device whose context is current on this thread, which there must be.
int current_device();
std::vector<int>& context_stack();

inline constexpr int kMaxDevices = 4;
/// Blocks while another thread is in drain_device().
void pass_context_lock(int device);
/// Waits until the streams of the current device are empty, holding its context lock.
void drain_device();

}  // namespace fake
