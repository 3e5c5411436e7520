#include "transports/ucx/worker.h"

#include <poll.h>
#include <pthread.h>

#include <array>
#include <utility>

#include "transports/interface/spin_budget.h"

namespace rankwise::transports::ucx {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kSlice = 50ms;
constexpr auto kSpin = 300us;
/// How often the stand-in looks whether callers have stopped coming.
constexpr auto kIdleCheck = 2ms;

}  // namespace

void Worker::Wakeup::signal() {
  if (sleeping && !std::exchange(signalled, true)) eventfd_write(fd.get(), 1);
}

Worker::Worker(ucp_context_h context, std::function<void()> deferred)
    : deferred_(std::move(deferred)) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h made = nullptr;
  LogCapture::check(ucp_worker_create(context, &params, &made));
  worker_.reset(made);
  LogCapture::check(ucp_worker_get_efd(made, &descriptor_));
  thread_ = std::thread([this] { run_progress_thread(); });
  pthread_setname_np(thread_.native_handle(), "rankwise-ucx");
}

void Worker::stop() {
  if (!thread_.joinable()) return;
  {
    const Lock lock(*this);
    stopping_ = true;
    progress_wakeup_.signal();
    needed_.notify_one();
  }
  thread_.join();
}

void Worker::wake() {
  const Lock lock(*this);
  ++wakes_;
  notify();
}

void Worker::prepare_to_sleep() {
  const Lock lock(*this);
  if (std::exchange(caller_progressed_, false)) needed_.notify_one();
}

void Worker::notify() {
  waiter_.signal();
  progress_wakeup_.signal();
  changed_.notify_all();
}

bool Worker::step() {
  const bool moved = ucp_worker_progress(get()) > 0;
  deferred_();
  return moved;
}

void Worker::poll() {
  step();
  caller_progressed_ = sends_ == 0;
  if (sends_ > 0 && waiters_ == 0) needed_.notify_one();
}

void Worker::sleep(Lock& lock, Wakeup& wakeup, std::chrono::milliseconds limit) {
  const bool armed = ucp_worker_arm(get()) == UCS_OK;
  std::array<pollfd, 2> events{{{descriptor_, POLLIN, 0}, {wakeup.fd.get(), POLLIN, 0}}};
  wakeup.sleeping = true;
  lock.lock_.unlock();
  if (armed) ::poll(events.data(), events.size(), static_cast<int>(limit.count()));
  lock.lock_.lock();
  wakeup.sleeping = false;
  eventfd_t count = 0;
  if (std::exchange(wakeup.signalled, false)) eventfd_read(wakeup.fd.get(), &count);
}

void Worker::wait(const std::function<bool()>& ready) {
  Lock lock(*this);
  if (ready()) return;
  thread_local transports::SpinBudget spin_budget(kSpin);
  spin_budget.renew();
  const auto end = Clock::now() + kSlice;
  const std::uint64_t wakes = wakes_;
  ++waiters_;
  for (;;) {
    const bool moved = step();
    const auto now = Clock::now();
    if (ready() || wakes != wakes_ || now >= end) break;
    if (moved) spin_budget.renew();
    if (moved || spin_budget.lasts()) {
      lock.lock_.unlock();
      if (!moved) spin_budget.yield();
      lock.lock_.lock();
    } else if (waiter_.sleeping) {
      changed_.wait_until(lock.lock_, end);
    } else {
      sleep(lock, waiter_, std::chrono::ceil<std::chrono::milliseconds>(end - now));
    }
  }
  caller_progressed_ = true;
  if (--waiters_ > 0) {
    changed_.notify_all();  // One of them may have to take over the descriptor.
  } else if (parked_) {
    needed_.notify_one();
  }
}

void Worker::run_progress_thread() {
  for (;;) {
    Lock lock(*this);
    if (stopping_) return;
    if (std::exchange(caller_progressed_, false)) {
      needed_.wait_for(lock.lock_, kIdleCheck);
    } else if (waiters_ > 0) {
      parked_ = true;
      needed_.wait(lock.lock_);
      parked_ = false;
    } else if (!step()) {
      sleep(lock, progress_wakeup_, 4 * kSlice);
    }
  }
}

}  // namespace rankwise::transports::ucx
