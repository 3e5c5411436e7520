#include "net/loop.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "base/process.h"
#include "net/connection.h"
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
  // A thread that finds no room for a heap of its own takes a page for each allocation, and OpenSSL
  // makes thousands on its first use. So that use is on this thread.
  if (memory_is_limited()) {
    require_memory(memory_headroom(), "start an event loop");
    const TlsSession unused(TlsSession::Server, {});
  }
  scratch_ = detail::Block(3 * kReadBytes);
  occupy_standard_descriptors();
  // libuv aborts if it cannot make the pipe that it keeps for signals.
  require_descriptors(6, "start an event loop");
  int status = uv_loop_init(&loop_);
  if (status == 0) {
    status = uv_async_init(&loop_, &wakeup_, [](uv_async_t* wakeup) {
      static_cast<Loop*>(wakeup->data)->run_posted();
    });
    if (status != 0) uv_loop_close(&loop_);
  }
  if (status != 0)
    throw Error(fmt::format("cannot start an event loop: {}", explain_errno(-status)));
  wakeup_.data = this;
  loop_.data = this;
  try {
    thread_ = start_thread("rankwise-net", [this] { uv_run(&loop_, UV_RUN_DEFAULT); });
  } catch (...) {
    uv_close(reinterpret_cast<uv_handle_t*>(&wakeup_), nullptr);
    uv_run(&loop_, UV_RUN_DEFAULT);
    uv_loop_close(&loop_);
    throw;
  }
}

Loop::~Loop() {
  post([this] { uv_close(reinterpret_cast<uv_handle_t*>(&wakeup_), nullptr); });
  thread_.join();
  uv_loop_close(&loop_);
}

std::shared_ptr<Loop> Loop::shared() {
  struct Slot {
    ForkGuard fork_guard;
    std::weak_ptr<Loop> loop;
  };
  static std::mutex mutex;
  static auto& slot = *new Slot();  // Groups may outlive the statics.
  const std::lock_guard lock(mutex);
  auto loop = slot.fork_guard.forked() ? nullptr : slot.loop.lock();
  if (!loop) slot = {{}, loop = make_fork_safe<Loop>()};
  return loop;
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
  for (const auto& task : tasks) guard(&loop_, std::cref(task));
}

void Loop::drop_connections() {
  release_reserve();
  const auto drop = [](uv_handle_t* handle, void*) {
    if (handle->type != UV_TCP || handle->data == nullptr) return;
    static_cast<Connection*>(handle->data)->drop_for_lack_of_memory();
  };
  uv_walk(&loop_, drop, nullptr);
}

Timer::Timer(Loop& loop, std::function<void()> fire) : fire_(std::move(fire)) {
  uv_timer_init(loop.get(), handle_.get());
}

void Timer::start(Seconds delay) {
  const auto milliseconds = static_cast<std::uint64_t>(std::min(delay.count(), 1e9) * 1000);
  const auto fire = [](uv_timer_t* timer) {
    Loop::guard(timer->loop, [timer] {
      const auto copy = static_cast<Timer*>(timer->data)->fire_;
      copy();
    });
  };
  uv_update_time(handle_.get()->loop);  // A long write may have come since its last look.
  uv_timer_start(handle_.get(), fire, milliseconds, 0);
}

bool Timer::running() const { return uv_is_active(reinterpret_cast<uv_handle_t*>(handle_.get())); }

}  // namespace rankwise::net
