#pragma once

#include <ucp/api/ucp.h>

#include <functional>
#include <memory>

#include "transports/interface/driver.h"
#include "transports/ucx/log_capture.h"

namespace rankwise::transports::ucx {

/// UCX's worker, with the threads that drive it.
class Worker final : public Driver {
 public:
  /// Hold one around every use of UCX. Its callbacks run inside one.
  class Lock {
   public:
    explicit Lock(Worker& worker) : lock_(worker) {}

   private:
    LogCapture capture_;
    Driver::Lock lock_;
  };

  /// `deferred` runs after each step, for what a callback may not do.
  Worker(ucp_context_h context, std::function<void()> deferred);
  ~Worker() override { stop(); }

  using Driver::stop;

  /// Returns when `ready()`, which runs inside a Lock; after about 50 ms; or after wake().
  void wait(const std::function<bool()>& ready);

  // The rest need a Lock.

  ucp_worker_h get() const { return worker_.get(); }

  /// Makes one step of progress, for a caller that will soon be back or call prepare_to_sleep().
  void poll();

  /// While sends are unfinished, the progress thread runs even if callers poll.
  void count_sends(int change) { sends_ += change; }

 private:
  bool step() override;
  int arm() override { return ucp_worker_arm(get()) == UCS_OK ? descriptor_ : -1; }

  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  int descriptor_ = -1;
  std::function<void()> deferred_;
  int sends_ = 0;
};

}  // namespace rankwise::transports::ucx
