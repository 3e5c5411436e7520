#pragma once

#include <atomic>
#include <mutex>
#include <string_view>

#include "backends/nccl/library.h"

namespace rankwise::backends::nccl {

/// An NCCL communicator whose calls are as fast as a blocking one's, and which another thread can
/// still abort at any time.
///
/// NCCL allows an abort only while no thread is in a call on that communicator. Its answer is the
/// non-blocking mode, which starts and joins a thread for every call. So there are two here: a
/// non-blocking parent that carries no data, and a blocking child that shares its resources. An
/// abort of the parent ends the child's kernels and waits, and after that the child is free to go.
class Communicator {
 public:
  explicit Communicator(const Library& nccl) : nccl_(nccl) {}

  /// These three are as in GpuBackend.
  void join(int rank, int size, std::string_view unique_id);
  void check();
  void end(bool orderly) noexcept;

  /// Runs `calls(comm)`, which returns NCCL's result, and waits until their work is on its stream.
  template <class Calls>
  void launch(Calls calls) {
    const auto lock = use(child_);
    for (ncclResult_t state = calls(child_.comm); !nccl_.check(state); state = state_of(child_)) {
      require_open();  // NCCL's variables have made the child non-blocking.
    }
  }

 private:
  /// NCCL lets one thread at a time use a communicator, even to ask for its state.
  struct Handle {
    std::mutex mutex;
    ncclComm_t comm = nullptr;
  };

  std::unique_lock<std::mutex> use(Handle& handle);
  void require_open() const;
  ncclResult_t state_of(const Handle& handle) const;
  void await_parent();
  /// The caller holds the handle's lock.
  void release(Handle& handle, bool orderly) const;

  const Library& nccl_;
  Handle parent_;
  Handle child_;
  std::atomic<bool> joined_{false};
  std::atomic<bool> ended_{false};
};

}  // namespace rankwise::backends::nccl
