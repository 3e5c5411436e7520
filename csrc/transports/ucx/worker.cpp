#include "transports/ucx/worker.h"

#include <poll.h>
#include <pthread.h>

#include <array>
#include <utility>

#include "transports/interface/spin_budget.h"

namespace rankwise::backends::ucx {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kSlice = 50ms;
constexpr auto kSpin = 300us;
/// How often the stand-in looks whether callers have stopped coming.
constexpr auto kNap = 2ms;

}  // namespace

void Worker::Doorbell::ring() {
  if (sleeping && !std::exchange(rung, true)) eventfd_write(fd.get(), 1);
}

Worker::Worker(ucp_context_h context, std::function<void()> chores) : chores_(std::move(chores)) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h made = nullptr;
  Hush::check(ucp_worker_create(context, &params, &made));
  worker_.reset(made);
  Hush::check(ucp_worker_get_efd(made, &descriptor_));
  thread_ = std::thread([this] { stand_in(); });
  pthread_setname_np(thread_.native_handle(), "rankwise-ucx");
}

void Worker::stop() {
  if (!thread_.joinable()) return;
  {
    const Visit visit(*this);
    stopping_ = true;
    stand_in_.ring();
    needed_.notify_one();
  }
  thread_.join();
}

void Worker::wake() {
  const Visit visit(*this);
  ++wakes_;
  announce();
}

void Worker::rest() {
  const Visit visit(*this);
  if (std::exchange(visited_, false)) needed_.notify_one();
}

void Worker::announce() {
  waiter_.ring();
  stand_in_.ring();
  news_.notify_all();
}

bool Worker::step() {
  const bool moved = ucp_worker_progress(get()) > 0;
  chores_();
  return moved;
}

void Worker::poll() {
  step();
  visited_ = sends_ == 0;
  if (sends_ > 0 && waiters_ == 0) needed_.notify_one();
}

void Worker::sleep(Visit& visit, Doorbell& doorbell, std::chrono::milliseconds limit) {
  const bool armed = ucp_worker_arm(get()) == UCS_OK;
  std::array<pollfd, 2> events{{{descriptor_, POLLIN, 0}, {doorbell.fd.get(), POLLIN, 0}}};
  doorbell.sleeping = true;
  visit.lock_.unlock();
  if (armed) ::poll(events.data(), events.size(), static_cast<int>(limit.count()));
  visit.lock_.lock();
  doorbell.sleeping = false;
  eventfd_t rings = 0;
  if (std::exchange(doorbell.rung, false)) eventfd_read(doorbell.fd.get(), &rings);
}

void Worker::wait(const std::function<bool()>& ready) {
  Visit visit(*this);
  if (ready()) return;
  thread_local transport::Warmth warmth(kSpin);
  warmth.renew();
  const auto end = Clock::now() + kSlice;
  const std::uint64_t wakes = wakes_;
  ++waiters_;
  for (;;) {
    const bool moved = step();
    const auto now = Clock::now();
    if (ready() || wakes != wakes_ || now >= end) break;
    if (moved) warmth.renew();
    if (moved || warmth.lasts()) {
      visit.lock_.unlock();
      if (!moved) warmth.yield();
      visit.lock_.lock();
    } else if (waiter_.sleeping) {
      news_.wait_until(visit.lock_, end);
    } else {
      sleep(visit, waiter_, std::chrono::ceil<std::chrono::milliseconds>(end - now));
    }
  }
  visited_ = true;
  if (--waiters_ > 0) {
    news_.notify_all();  // One of them may have to take over the descriptor.
  } else if (parked_) {
    needed_.notify_one();
  }
}

void Worker::stand_in() {
  for (;;) {
    Visit visit(*this);
    if (stopping_) return;
    if (std::exchange(visited_, false)) {
      needed_.wait_for(visit.lock_, kNap);
    } else if (waiters_ > 0) {
      parked_ = true;
      needed_.wait(visit.lock_);
      parked_ = false;
    } else if (!step()) {
      sleep(visit, stand_in_, 4 * kSlice);
    }
  }
}

}  // namespace rankwise::backends::ucx
