#pragma once

#include <ucp/api/ucp.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "transports/ucx/event_fd.h"
#include "transports/ucx/log_capture.h"

namespace rankwise::backends::ucx {

/// UCX's worker, and who drives it. UCX moves nothing unless a thread does.
///
/// A thread that waits drives it, spinning and then sleeping on UCX's descriptor. Only one sleeps
/// there, since it may consume another's event, and the rest sleep until there is news. A thread of
/// our own stands in when no caller has come for a moment. Until then it keeps off the descriptor,
/// where each message would wake it.
class Worker {
 public:
  /// Hold one around every use of UCX. Its callbacks run inside one.
  class Visit {
   public:
    explicit Visit(Worker& worker) : lock_(worker.mutex_) {}

   private:
    friend Worker;
    Hush hush_;
    std::unique_lock<std::mutex> lock_;
  };

  /// `chores` runs after each step, for what a callback may not do.
  Worker(ucp_context_h context, std::function<void()> chores);
  ~Worker() { stop(); }

  /// Ends the stand-in. Call it outside a Visit.
  void stop();

  /// As Transport's.
  void wake();
  void rest();

  /// Returns when `ready()`, which runs inside a Visit; after about 50 ms; or after wake().
  void wait(const std::function<bool()>& ready);

  // The rest need a Visit.

  ucp_worker_h get() const { return worker_.get(); }

  /// One step, for a caller that will soon be back or call rest().
  void poll();

  /// Says that a waiter may now be ready, or that UCX has work that no event announces.
  void announce();

  /// While sends are unfinished, polling does not keep the stand-in away.
  void count_sends(int change) { sends_ += change; }

 private:
  /// Ends a thread's sleep on UCX's descriptor.
  struct Doorbell {
    void ring();

    EventFd fd;
    bool sleeping = false;
    bool rung = false;
  };

  bool step();
  void sleep(Visit& visit, Doorbell& doorbell, std::chrono::milliseconds limit);
  void stand_in();

  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  int descriptor_ = -1;
  std::function<void()> chores_;

  std::mutex mutex_;
  Doorbell waiter_;
  std::condition_variable news_;
  int waiters_ = 0;
  int sends_ = 0;
  std::uint64_t wakes_ = 0;

  Doorbell stand_in_;
  std::condition_variable needed_;
  bool visited_ = false;  ///< Whether a caller has driven since the stand-in last looked.
  bool parked_ = false;   ///< Whether the stand-in sleeps until the waiters have gone.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace rankwise::backends::ucx
