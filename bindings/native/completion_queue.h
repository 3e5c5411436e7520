#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

namespace rankwise::python {

/// Carries the news of finished calls from the library's threads, which never take the GIL, to a
/// Python thread.
class CompletionQueue {
 public:
  std::function<void()> reporter(std::uint64_t ticket) {
    return [this, ticket] {
      const std::lock_guard lock(mutex_);
      tickets_.push_back(ticket);
      changed_.notify_one();
    };
  }

  std::vector<std::uint64_t> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !tickets_.empty(); });
    return std::exchange(tickets_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::uint64_t> tickets_;
};

}  // namespace rankwise::python
