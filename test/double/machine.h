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

namespace fake {

using Task = std::function<void()>;

void require(bool holds, const char* rule);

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

  /// Goes into the graph, if the stream is being captured.
  void enqueue(Task task);
  void synchronize();

  std::shared_ptr<Graph> capture;

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

/// The device whose context is current on this thread, which there must be.
int current_device();
std::vector<int>& context_stack();

}  // namespace fake
