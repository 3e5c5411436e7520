#include "group/gpu/device_thread.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/process.h"

namespace rankwise::group {

struct DeviceThread::Queue {
  void run() {
    while (const auto task = pop()) task();
  }

  std::function<void()> pop() {
    std::unique_lock lock(mutex);
    has_thread = changed.wait_for(lock, std::chrono::seconds(1), [this] { return !tasks.empty(); });
    if (!has_thread) return nullptr;
    auto task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  bool has_thread = false;
};

DeviceThread::DeviceThread(const char* name, gpu::Device& device)
    : name_(name), device_(device), queue_(std::make_shared<Queue>()) {}

void DeviceThread::push(std::function<void()> task) {
  const std::lock_guard lock(queue_->mutex);
  if (!queue_->has_thread) start_thread(name_, [queue = queue_] { queue->run(); }).detach();
  queue_->has_thread = true;
  queue_->tasks.push_back(std::move(task));
  queue_->changed.notify_one();
}

}  // namespace rankwise::group
