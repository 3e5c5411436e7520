#pragma once

#include <ucp/api/ucp.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "transports/ucx/event_fd.h"
#include "transports/ucx/log_capture.h"

namespace rankwise::transports::ucx {

/// UCX's worker, and who drives it. UCX moves nothing unless a thread does.
///
/// A thread that waits drives it, spinning and then sleeping on UCX's descriptor. Only one sleeps
/// there, since it may consume another's event, and the rest sleep until there is news. A thread of
/// our own stands in when no caller has come for a moment. Until then it keeps off the descriptor,
/// where each message would wake it.
class Worker {
 public:
  /// Hold one around every use of UCX. Its callbacks run inside one.
  class Lock {
   public:
    explicit Lock(Worker& worker) : lock_(worker.mutex_) {}

   private:
    friend Worker;
    LogCapture capture_;
    std::unique_lock<std::mutex> lock_;
  };

  /// `deferred` runs after each step, for what a callback may not do.
  Worker(ucp_context_h context, std::function<void()> deferred);
  ~Worker() { stop(); }

  /// Ends the stand-in. Call it outside a Lock.
  void stop();

  /// As Transport's.
  void wake();
  void prepare_to_sleep();

  /// Returns when `ready()`, which runs inside a Lock; after about 50 ms; or after wake().
  void wait(const std::function<bool()>& ready);

  // The rest need a Lock.

  ucp_worker_h get() const { return worker_.get(); }

  /// One step, for a caller that will soon be back or call prepare_to_sleep().
  void poll();

  /// Says that a waiter may now be ready, or that UCX has work that no event announces.
  void notify();

  /// While sends are unfinished, polling does not keep the stand-in away.
  void count_sends(int change) { sends_ += change; }

 private:
  /// Ends a thread's sleep on UCX's descriptor.
  struct Wakeup {
    void signal();

    EventFd fd;
    bool sleeping = false;
    bool signalled = false;
  };

  bool step();
  void sleep(Lock& lock, Wakeup& wakeup, std::chrono::milliseconds limit);
  void run_progress_thread();

  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  int descriptor_ = -1;
  std::function<void()> deferred_;

  std::mutex mutex_;
  Wakeup waiter_;
  std::condition_variable changed_;
  int waiters_ = 0;
  int sends_ = 0;
  std::uint64_t wakes_ = 0;

  Wakeup progress_wakeup_;
  std::condition_variable needed_;
  bool caller_progressed_ = false;  ///< Whether a caller has driven since the stand-in last looked.
  bool parked_ = false;             ///< Whether the stand-in sleeps until the waiters have gone.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace rankwise::transports::ucx
