#pragma once

#include <atomic>
#include <mutex>

#include "backends/interface/gpu_backend.h"
#include "backends/nccl/library.h"

namespace rankwise::backends::nccl {

/// One ncclComm_t. NCCL lets one thread at a time use it, even to ask for its state.
class Handle final : public IdleCommunicator {
 public:
  enum Mode : std::uint8_t {
    NonBlocking,
    /// It is non-blocking too, and what is split from it shares its resources and its abort.
    Sharing,
    Blocking,
  };

  explicit Handle(const Library& nccl) : nccl_(nccl) {}

  /// Each of these sets the communicator up, and waits for its other ranks. An abort ends that
  /// wait: of the `source` for a split or a shrink, and else of this one.
  void initialise(const GpuJoin& how, Mode mode);
  void split_from(Handle& source, int color, int key, Mode mode);
  void shrink_from(Handle& source, std::vector<int> excluded);
  void grow_from(Handle* source, const GpuJoin& how);

  bool is_usable() override;
  std::shared_ptr<IdleCommunicator> split(int color, int key) override;
  std::string make_grow_id() override;
  void abort() noexcept override { release(false); }

  /// Runs `calls(comm)`, which returns NCCL's result, and waits until their work is on its stream.
  template <class Calls>
  void launch(Calls calls) {
    const auto lock = use();
    for (ncclResult_t result = calls(comm_); !nccl_.check(result); result = state()) {
      require_open();  // NCCL's variables have made it non-blocking.
    }
  }

  /// Throws the communicator's error, unless another thread is using it.
  void check();
  /// Refuses all further calls, and returns whether the last one has ended within `limit`.
  bool close(Seconds limit);
  void release(bool orderly) noexcept;

 private:
  std::unique_lock<std::mutex> use();
  void require_open() const;
  ncclResult_t state() const;
  void await_idle();
  template <class Call>
  void derive_from(Handle& source, Call call);

  const Library& nccl_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  /// NCCL's own thread writes a split or a shrink of this communicator here.
  ncclComm_t derived_ = nullptr;
  bool has_unused_grow_id_ = false;  ///< Its ranks would take that id for the next one.
  std::atomic<bool> closed_{false};
};

}  // namespace rankwise::backends::nccl
