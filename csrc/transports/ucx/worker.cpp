#include "transports/ucx/worker.h"

#include <pthread.h>

#include <utility>

namespace rankwise::transports::ucx {

Worker::Worker(ucp_context_h context, std::function<void()> deferred)
    : deferred_(std::move(deferred)) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h made = nullptr;
  LogCapture::check(ucp_worker_create(context, &params, &made));
  worker_.reset(made);
  LogCapture::check(ucp_worker_get_efd(made, &descriptor_));
  progress_thread = std::thread([this] { run_progress_thread(); });
  pthread_setname_np(progress_thread.native_handle(), "rankwise-ucx");
}

bool Worker::step() {
  const LogCapture capture;
  const bool moved = ucp_worker_progress(get()) > 0;
  deferred_();
  return moved;
}

void Worker::poll() {
  step();
  if (sends_ == 0) return note_caller();
  if (!has_waiters()) call_progress_thread();
}

void Worker::wait(const std::function<bool()>& ready) {
  const LogCapture capture;
  Driver::wait(ready, [this] { return step(); });
}

}  // namespace rankwise::transports::ucx
