#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/nccl/handle.h"

namespace rankwise::backends::nccl {

/// An NCCL communicator whose calls are as fast as a blocking one's, and which another thread can
/// still abort at any time.
///
/// NCCL allows an abort only while no thread is in a call on that communicator. Its answer is the
/// non-blocking mode, which starts and joins a thread for every call. So there are two here: a
/// non-blocking parent that carries no data, and a blocking child that shares its resources. An
/// abort of the parent ends the child's kernels and waits, and after that the child is free to go.
///
/// Whatever is split from that parent would be aborted with it. So other groups are made from a
/// third, idle communicator, of which the parent is itself a split.
class Communicator {
 public:
  explicit Communicator(const Library& nccl) : nccl_(nccl) {}

  /// These three are as in GpuBackend.
  std::shared_ptr<IdleCommunicator> join(const GpuJoin& how);
  void check();
  void end(bool orderly) noexcept;

  /// Runs `calls(comm)`, which returns NCCL's result, and waits until their work is on its stream.
  template <class Calls>
  void launch(Calls calls) {
    child_.launch(calls);
  }

 private:
  /// Has end() abort the handle for as long as the set-up lasts. Throws if end() has come already.
  std::shared_ptr<Handle> involve(std::shared_ptr<Handle> handle);
  std::shared_ptr<Handle> make_idle(const GpuJoin& how);

  const Library& nccl_;
  std::shared_ptr<Handle> parent_;  ///< Other threads read it only once `joined_` is set.
  Handle child_{nccl_};
  std::atomic<bool> joined_{false};

  std::mutex mutex_;  ///< It guards the next two, and the setting of `joined_`.
  std::vector<std::shared_ptr<Handle>> involved_;  ///< Each comes before those made from it.
  bool ended_ = false;
};

}  // namespace rankwise::backends::nccl
