#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "gil.h"

namespace rankwise::python {

/// Carries the Python callbacks of finished calls from the library's threads, which never take the
/// GIL, to the Python thread that runs them.
class CompletionQueue {
 public:
  /// Returns a function that any thread may call, once, to add `callback` to the queue.
  std::function<void()> pusher_of(py::object callback) {
    return [this, owned = callback.release()] {
      const std::lock_guard lock(mutex_);
      callbacks_.push_back(owned);
      changed_.notify_one();
    };
  }

  py::object pop() {
    return py::reinterpret_steal<py::object>(without_gil([this] {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return !callbacks_.empty(); });
      const py::handle first = callbacks_.front();
      callbacks_.pop_front();
      return first;
    }));
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<py::handle> callbacks_;
};

}  // namespace rankwise::python
