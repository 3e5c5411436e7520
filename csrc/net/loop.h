#pragma once

#include <uv.h>

#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <thread>
#include <vector>

#include "base/limits.h"
#include "rankwise/detail/block.h"
#include "rankwise/runtime.h"

namespace rankwise::net {

/// A libuv loop on a thread of its own. Whatever uses the loop is made, used and destroyed on that
/// thread, and must be gone before the Loop is.
class Loop {
 public:
  Loop();
  ~Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  /// One loop for all its callers in this process, which saves each a thread and five descriptors.
  static std::shared_ptr<Loop> shared();

  /// Runs `task` on the loop's thread, after those posted before. It may throw only for lack of
  /// memory.
  void post(std::function<void()> task);

  /// Runs `task` on the loop's thread, and returns its result. That thread must not call it.
  template <class Task>
  auto call(Task task) {
    auto packaged = std::make_shared<std::packaged_task<decltype(task())()>>(std::move(task));
    auto result = packaged->get_future();
    post([packaged] { (*packaged)(); });
    return result.get();
  }

  uv_loop_t* get() { return &loop_; }
  static Loop& of(uv_loop_t* loop) { return *static_cast<Loop*>(loop->data); }

  /// All the loop's connections share these buffers, since each read is consumed before the next.
  /// The second also has room for a record that an earlier read began.
  static constexpr std::size_t kReadBytes = std::size_t{128} << 10;
  std::span<char> ciphertext() { return {scratch_.data(), kReadBytes}; }
  std::span<char> plaintext() { return {scratch_.data() + kReadBytes, 2 * kReadBytes}; }

  /// Runs one of libuv's callbacks, which no exception may leave. One that runs out of memory may
  /// have lost a frame, so all the loop's connections then end.
  template <class Callback>
  static void guard(uv_loop_t* loop, Callback callback) {
    try {
      callback();
    } catch (const std::bad_alloc&) {
      of(loop).drop_connections();
    }
  }

  /// Call it when memory has run out, so that connections can still end and say why.
  void release_reserve() { reserve_.release(); }

 private:
  void run_posted();
  void drop_connections();

  MemoryReserve reserve_{std::size_t{2} << 20};
  detail::Block scratch_;
  uv_loop_t loop_{};
  uv_async_t wakeup_{};
  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
  std::thread thread_;
};

/// Owns a libuv handle, whose memory must last until libuv has finished closing it.
template <class Raw>
class Handle {
 public:
  explicit Handle(void* owner) { raw_->data = owner; }
  ~Handle() {
    auto* handle = reinterpret_cast<uv_handle_t*>(raw_);
    handle->data = nullptr;  // Cancelled requests still call back, and look here first.
    uv_close(handle, [](uv_handle_t* closed) { delete reinterpret_cast<Raw*>(closed); });
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  Raw* get() const { return raw_; }

 private:
  Raw* raw_ = new Raw{};
};

class Timer {
 public:
  /// `fire` may destroy the Timer.
  Timer(Loop& loop, std::function<void()> fire);

  /// Fires once after `delay`, in place of any earlier start.
  void start(Seconds delay);
  bool running() const;
  uv_loop_t* loop() const { return handle_.get()->loop; }

 private:
  std::function<void()> fire_;
  Handle<uv_timer_t> handle_{this};
};

}  // namespace rankwise::net
