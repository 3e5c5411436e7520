#include "transports/gloo/device.h"

#include <gloo/common/error.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <span>
#include <system_error>
#include <thread>
#include <utility>

#include "transports/interface/spin_budget.h"

namespace rankwise::transports::gloo {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
namespace tcp = ::gloo::transport::tcp;

constexpr auto kTick = 50ms;
constexpr auto kIdleTurn = 10ms;
constexpr auto kShortTurn = 200us;

// Gloo keeps these private. An explicit instantiation is the one place where C++ lets us name them.
tcp::Loop& loop_of(tcp::Device& device);
int epoll_of(tcp::Loop& loop);
bool is_done(tcp::Loop& loop);
void announce_turn(tcp::Loop& loop);

template <auto Loop, auto Epoll, auto Done, auto Mutex, auto Turned>
struct PrivateAccess {
  friend tcp::Loop& loop_of(tcp::Device& device) { return *(device.*Loop); }
  friend int epoll_of(tcp::Loop& loop) { return loop.*Epoll; }
  friend bool is_done(tcp::Loop& loop) { return loop.*Done; }
  /// Those who have removed a handler wait for this, to know that it is no longer in use.
  friend void announce_turn(tcp::Loop& loop) {
    const std::lock_guard lock(loop.*Mutex);
    (loop.*Turned).notify_all();
  }
};
template struct PrivateAccess<&tcp::Device::loop_, &tcp::Loop::fd_, &tcp::Loop::done_,
                              &tcp::Loop::m_, &tcp::Loop::cv_>;

}  // namespace

Device::CallGuard::~CallGuard() {
  if (--device_.callers_ > 0) return;
  const std::lock_guard lock(device_.mutex_);
  device_.calls_ended_.notify_one();
}

Device::BusyPollGuard::BusyPollGuard(Device& device) : device_(device) {
  ++device_.busy_pollers_;
  eventfd_write(device_.wakeup_fd_, 1);
}

Device::Device(const char* address, Events events)
    : events_(std::move(events)),
      device_(tcp::CreateDevice(address)),
      loop_(loop_of(static_cast<tcp::Device&>(*device_))),
      wakeup_fd_(eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (wakeup_fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  const std::future<void> took_over = took_over_.get_future();
  loop_.registerDescriptor(wakeup_fd_, EPOLLIN, this);
  took_over.wait();
}

Device::~Device() {
  {
    const BusyPollGuard busy_poll(*this);
    device_.reset();  // Joins the thread.
  }
  close(wakeup_fd_);
}

/// The first event comes while no other can be pending, and does not return until the end.
void Device::handleEvents(int /*events*/) {
  eventfd_t count = 0;
  eventfd_read(wakeup_fd_, &count);
  if (std::exchange(serving_, true)) return;
  took_over_.set_value();
  serve();
}

void Device::serve() {
  std::array<epoll_event, 64> ready{};
  transports::SpinBudget spin_budget(100us);
  for (auto next_tick = Clock::now(); !is_done(loop_); announce_turn(loop_)) {
    const bool polls = busy_pollers_ > 0 || spin_budget.lasts();
    const int count =
        epoll_wait(epoll_of(loop_), ready.data(), ready.size(), polls ? 0 : kIdleTurn.count());
    if (count > 0) {
      await_callers();
      for (const epoll_event& event : std::span(ready).first(count)) dispatch(event);
      spin_budget.renew();
    } else if (polls) {
      spin_budget.lasts() || busy_pollers_ == 0 ? spin_budget.yield()
                                                : std::this_thread::sleep_for(kShortTurn);
    }
    if (Clock::now() < next_tick) continue;
    next_tick = Clock::now() + kTick - kIdleTurn;
    events_.tick();
  }
}

void Device::await_callers() {
  if (callers_ == 0) return;
  std::unique_lock lock(mutex_);
  calls_ended_.wait_for(lock, kShortTurn, [this] { return callers_ == 0; });
}

void Device::dispatch(const epoll_event& event) const {
  try {
    static_cast<tcp::Handler*>(event.data.ptr)->handleEvents(static_cast<int>(event.events));
  } catch (const ::gloo::IoException&) {  // NOLINT(bugprone-empty-catch): its pair has closed.
  } catch (const std::exception& error) {
    events_.fault(error.what());
    std::this_thread::sleep_for(kShortTurn);  // It recurs until that connection is cut.
  }
}

}  // namespace rankwise::transports::gloo
