#include "machine.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <utility>

namespace fake {
namespace {

/// No processor maps addresses with this bit.
constexpr std::uintptr_t kOnGpu = std::uintptr_t{1} << 54;

constexpr std::size_t kMaxQueued = 1024;

struct Context {
  std::mutex lock;
  std::atomic<int> unfinished{0};
};

struct State {
  std::array<Context, kMaxDevices> contexts;
  std::mutex mutex;
  std::map<std::uintptr_t, std::vector<std::byte>> blocks;
  std::map<std::string, int> injections;
  std::map<std::string, int> counts;
};

/// Never destroyed, like the streams: their threads may run during exit.
State& state() {
  static auto* const only = new State();
  return *only;
}

}  // namespace

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "GPU double: broken rule: %s\n", rule);
  std::abort();
}

void count(const std::string& what) {
  const std::lock_guard lock(state().mutex);
  ++state().counts[what];
}

int injected(const std::string& what) {
  const std::lock_guard lock(state().mutex);
  const auto found = state().injections.extract(what);
  return found ? found.mapped() : 0;
}

void* allocate(std::size_t bytes, bool pinned) {
  std::vector<std::byte> block(bytes + 1, std::byte{0xEE});
  const auto address = reinterpret_cast<std::uintptr_t>(block.data()) | (pinned ? 0 : kOnGpu);
  const std::lock_guard lock(state().mutex);
  state().blocks.emplace(address, std::move(block));
  return reinterpret_cast<void*>(address);
}

void release(void* address) {
  const std::lock_guard lock(state().mutex);
  require(state().blocks.erase(reinterpret_cast<std::uintptr_t>(address)) == 1,
          "memory is freed once");
}

std::byte* resolve(const void* address, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const auto first = reinterpret_cast<std::uintptr_t>(address);
  const std::lock_guard lock(state().mutex);
  auto block = state().blocks.upper_bound(first);
  require(block != state().blocks.begin(), "a stream uses GPU or pinned memory only");
  --block;
  require(first + bytes < block->first + block->second.size(),
          "memory lives until the stream has used it");
  return block->second.data() + (first - block->first);
}

Stream& Stream::of(void* handle) {
  switch (reinterpret_cast<std::uintptr_t>(handle)) {
    case 0:
    case 1:
      static auto* const legacy = new Stream();
      return *legacy;
    case 2:
      static thread_local Stream per_thread;
      return per_thread;
    default:
      return *static_cast<Stream*>(handle);
  }
}

Stream::~Stream() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
  lock.unlock();
  thread_.join();
}

void Stream::enqueue(Task task) {
  if (capture) {
    capture->tasks.push_back(std::move(task));
    if (capture->origin != this) capture->unjoined.insert(this);
    return;
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return tasks_.size() < kMaxQueued; });
  ++state().contexts[current_device()].unfinished;
  tasks_.emplace_back(current_device(), std::move(task));
  changed_.notify_all();
}

void Stream::synchronize() {
  require(!capture, "a stream that is being captured is not waited for");
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> future = reached->get_future();
  enqueue([reached] { reached->set_value(); });
  future.wait();
}

void Stream::run() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const auto [device, task] = std::move(tasks_.front());
    tasks_.pop_front();
    changed_.notify_all();
    lock.unlock();
    task();
    --state().contexts[device].unfinished;
  }
}

std::vector<int>& context_stack() {
  // A vector would be destroyed before the functions that run at exit.
  static thread_local std::vector<int>* const stack = [] {
    static auto* const stacks = new std::deque<std::vector<int>>();
    const std::lock_guard lock(state().mutex);
    return &stacks->emplace_back();
  }();
  return *stack;
}

int current_device() {
  require(!context_stack().empty(), "a context is current");
  return context_stack().back();
}

void pass_context_lock(int device) { const std::lock_guard lock(state().contexts[device].lock); }

void drain_device() {
  Context& context = state().contexts[current_device()];
  const std::lock_guard lock(context.lock);
  while (context.unfinished > 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

}  // namespace fake

void double_load_module() { fake::drain_device(); }

void double_release(void* address) { fake::release(address); }

void double_inject(const char* what, int code) {
  const std::lock_guard lock(fake::state().mutex);
  fake::state().injections[what] = code;
}

int double_count(const char* what) {
  const std::lock_guard lock(fake::state().mutex);
  return fake::state().counts[what];
}
