#include "net/loop.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "base/process.h"
#include "rankwise/error.h"

namespace rankwise::net {
namespace {

/// libuv aborts when it closes descriptor 0, 1 or 2, which it could be given if the program had
/// closed them.
void occupy_standard_descriptors() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace

Loop::Loop() {
  occupy_standard_descriptors();
  int status = uv_loop_init(&loop_);
  if (status == 0) {
    status = uv_async_init(&loop_, &wakeup_, [](uv_async_t* wakeup) {
      static_cast<Loop*>(wakeup->data)->run_posted();
    });
    if (status != 0) uv_loop_close(&loop_);
  }
  if (status != 0) throw Error(fmt::format("cannot start an event loop: {}", uv_strerror(status)));
  wakeup_.data = this;
  thread_ = start_thread("rankwise-net", [this] { uv_run(&loop_, UV_RUN_DEFAULT); });
}

Loop::~Loop() {
  post([this] { uv_close(reinterpret_cast<uv_handle_t*>(&wakeup_), nullptr); });
  thread_.join();
  uv_loop_close(&loop_);
}

void Loop::post(std::function<void()> task) {
  // The signal is sent under the lock, so the last task cannot close the handle before it is sent.
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(task));
  uv_async_send(&wakeup_);
}

void Loop::run_posted() {
  std::vector<std::function<void()>> tasks;
  {
    const std::lock_guard lock(mutex_);
    tasks.swap(posted_);
  }
  for (const auto& task : tasks) task();
}

Timer::Timer(Loop& loop, std::function<void()> fire) : fire_(std::move(fire)) {
  uv_timer_init(loop.get(), handle_.get());
}

void Timer::start(Seconds delay) {
  const auto milliseconds = static_cast<std::uint64_t>(std::min(delay.count(), 1e9) * 1000);
  const auto fire = [](uv_timer_t* timer) {
    const auto copy = static_cast<Timer*>(timer->data)->fire_;
    copy();
  };
  uv_update_time(handle_.get()->loop);  // A long write may have come since its last look.
  uv_timer_start(handle_.get(), fire, milliseconds, 0);
}

bool Timer::running() const { return uv_is_active(reinterpret_cast<uv_handle_t*>(handle_.get())); }

}  // namespace rankwise::net
