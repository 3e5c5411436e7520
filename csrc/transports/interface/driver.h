#pragma once

#include <poll.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "transports/interface/event_fd.h"
#include "transports/interface/spin_budget.h"

namespace rankwise::transports {

/// Decides which thread drives a transport that moves nothing unless a thread does.
///
/// A thread that waits drives it, polling and then sleeping on the transport's descriptor. Only one
/// sleeps there, since it may consume another's event, and the rest sleep on a condition. A
/// progress thread takes over when no caller has come for a moment. Until then it stays off the
/// descriptor, where each message would wake it.
class Driver {
 public:
  /// Hold one around every use of the transport's state.
  class Lock {
   public:
    explicit Lock(Driver& driver) : driver_(driver), lock_(driver.mutex_, std::try_to_lock) {
      if (!lock_) contend();
    }

   private:
    friend Driver;

    void contend() {
      ++driver_.contenders_;
      lock_.lock();
      --driver_.contenders_;
    }

    /// A mutex is not fair, so a thread that polls would otherwise keep all others out.
    void let_others_in() {
      if (driver_.contenders_ == 0) return;
      lock_.unlock();
      std::this_thread::yield();
      contend();
    }

    Driver& driver_;
    std::unique_lock<std::mutex> lock_;
  };

  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  /// These do what the methods of Transport describe.
  void wake() {
    const Lock lock(*this);
    ++wakes_;
    notify();
  }
  void prepare_to_sleep() { call_progress_thread(); }
  void stop_polling() { polls_ = false; }

  /// Returns when `ready()`; after about 50 ms; or after wake(). `quick_step` is like step(), but
  /// may look only where the caller expects something. Both run inside a Lock.
  template <class Ready, class Step>
  void wait(Ready ready, Step quick_step) {
    Lock lock(*this);
    if (ready()) return;
    SpinBudget& spin_budget = own_spin_budget();
    const auto end = spin_budget.renew() + kSlice;
    const std::uint64_t wakes = wakes_;
    ++waiters_;
    for (bool slept = false;;) {
      const bool moved = std::exchange(slept, false) ? step() : quick_step();
      if (ready() || wakes != wakes_) break;
      const auto now = moved ? spin_budget.renew() : SpinBudget::Clock::now();
      if (now >= end) break;
      if (moved) {
        lock.let_others_in();
      } else if (polls_ && spin_budget.lasts(now)) {
        lock.lock_.unlock();
        spin_budget.yield(now);
        lock.contend();
      } else if (waiter_.sleeping) {
        changed_.wait_until(lock.lock_, end);
      } else {
        sleep(lock, waiter_, std::chrono::ceil<std::chrono::milliseconds>(end - now));
        slept = true;
      }
    }
    note_caller();
    if (--waiters_ > 0) {
      changed_.notify_all();  // One of them may have to take over the descriptor.
    } else if (parked_) {
      const std::lock_guard rest(rest_mutex_);
      needed_.notify_one();
    }
  }

  // The rest need a Lock.

  /// Says that a caller has made a step, and will soon be back or call prepare_to_sleep().
  void note_caller() {
    caller_progressed_.store(true, std::memory_order_relaxed);
    if (has_unannounced_work()) notify();
  }

  /// Says that a waiter may now be ready.
  void notify_waiters() {
    waiter_.signal();
    changed_.notify_all();
  }

  /// Says also that there is work which the descriptor will not announce.
  void notify() {
    notify_waiters();
    progress_wakeup_.signal();
  }

 protected:
  Driver() = default;
  virtual ~Driver() = default;

  /// Does what can be done without waiting, and returns whether anything moved.
  virtual bool step() = 0;

  /// Returns a descriptor that is readable once step() has work, or -1 if it has some already.
  virtual int arm() = 0;

  /// Whether step() has work for which the descriptor would not wake a thread that sleeps on it.
  virtual bool has_unannounced_work() const { return false; }

  bool has_waiters() const { return waiters_ > 0; }

  /// Has the progress thread take over now, unless a caller is waiting.
  void call_progress_thread() {
    const std::lock_guard rest(rest_mutex_);
    caller_progressed_ = false;
    needed_.notify_one();
  }

  /// The body of `progress_thread`, which the transport starts once it is complete.
  void run_progress_thread() {
    while (await_turn()) {
      Lock lock(*this);
      if (step()) {
        lock.let_others_in();
      } else if (!stopping_) {
        sleep(lock, progress_wakeup_, 4 * kSlice);
      }
    }
  }

  /// Ends the progress thread. The caller must not hold a Lock.
  void stop() {
    if (!progress_thread.joinable()) return;
    {
      const Lock lock(*this);
      stopping_ = true;
      progress_wakeup_.signal();
    }
    call_progress_thread();
    progress_thread.join();
  }

  std::thread progress_thread;

 private:
  static constexpr std::chrono::milliseconds kSlice{50};
  static constexpr std::chrono::microseconds kSpin{300};
  /// How often the progress thread checks whether callers have stopped coming.
  static constexpr std::chrono::milliseconds kIdleCheck{2};

  /// Ends a thread's sleep on the transport's descriptor.
  struct Wakeup {
    void signal() {
      if (sleeping && !std::exchange(signalled, true)) eventfd_write(fd.get(), 1);
    }

    EventFd fd;
    bool sleeping = false;
    bool signalled = false;
  };

  static SpinBudget& own_spin_budget() {
    thread_local SpinBudget spin_budget(kSpin);
    return spin_budget;
  }

  void sleep(Lock& lock, Wakeup& wakeup, std::chrono::milliseconds limit) {
    std::array<pollfd, 2> events{{{arm(), POLLIN, 0}, {wakeup.fd.get(), POLLIN, 0}}};
    wakeup.sleeping = true;
    lock.lock_.unlock();
    if (events[0].fd >= 0) ::poll(events.data(), events.size(), static_cast<int>(limit.count()));
    lock.contend();
    wakeup.sleeping = false;
    eventfd_t count = 0;
    if (std::exchange(wakeup.signalled, false)) eventfd_read(wakeup.fd.get(), &count);
  }

  /// Waits until no caller drives the transport. Returns false if the thread must end.
  bool await_turn() {
    std::unique_lock rest(rest_mutex_);
    while (!stopping_) {
      if (caller_progressed_.exchange(false)) {
        needed_.wait_for(rest, kIdleCheck);
        continue;
      }
      // A waiter that leaves reads this after it has lowered the count, so one of the two sees the
      // other's change.
      parked_ = true;
      const bool is_free = waiters_ == 0;
      if (!is_free) needed_.wait(rest);
      parked_ = false;
      if (is_free) return true;
    }
    return false;
  }

  std::mutex mutex_;
  std::atomic<bool> polls_{true};
  std::atomic<int> contenders_{0};
  Wakeup waiter_;
  Wakeup progress_wakeup_;
  std::condition_variable changed_;
  std::uint64_t wakes_ = 0;

  /// The progress thread rests under a lock of its own, so that its checks do not delay a caller.
  std::mutex rest_mutex_;
  std::condition_variable needed_;
  std::atomic<int> waiters_{0};
  std::atomic<bool> caller_progressed_{false};  ///< It is reset by each of those checks.
  std::atomic<bool> parked_{false};  ///< Whether the thread sleeps until the waiters have gone.
  std::atomic<bool> stopping_{false};
};

}  // namespace rankwise::transports
