#pragma once

// The life of a pretended NCCL communicator: its set-up, its connections, its launches and its end.

#include <nccl.h>

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "fabric.h"

struct ncclComm {
  /// A child that shares its parent's resources has the same flag.
  explicit ncclComm(std::shared_ptr<std::atomic<bool>> flag) : aborted(std::move(flag)) {}

  std::shared_ptr<std::atomic<bool>> aborted;
  std::string name;
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;
  bool shares_with_children = false;
  int children = 0;
  bool has_grow_id = false;
  std::shared_ptr<std::atomic<bool>> child_aborted;  ///< An abort also ends a split in progress.

  fake::Fabric fabric{aborted};     ///< Kernels use it.
  fake::Fabric bootstrap{aborted};  ///< The host uses it to make connections.
  fake::Fabric aborts{aborted};     ///< A rank that aborts leaves a note there.
  std::set<std::string> connected;

  std::atomic<ncclResult_t> state{ncclSuccess};
  std::shared_ptr<std::atomic<ncclResult_t>> kernel_error =
      std::make_shared<std::atomic<ncclResult_t>>(ncclSuccess);
  std::atomic<int> callers{0};
  std::atomic<bool> ended{false};
  bool finalized = false;
  std::thread helper;
  std::shared_future<void> last_kernel;
  std::shared_ptr<int> graph_references = std::make_shared<int>();
};

namespace fake {

/// One call on a communicator.
class Use {
 public:
  explicit Use(ncclComm_t comm, bool needs_idle = true);
  ~Use() { --comm_->callers; }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;

 private:
  ncclComm_t comm_;
};

/// What a launch needs connected. Each is connected on its first use, which waits on the host for
/// the ranks at its other ends.
struct Connections {
  std::string algorithm;  ///< It joins all ranks.
  std::set<int> to{};
  std::set<int> from{};
};

/// The kernel returns false if a transfer was cut short.
ncclResult_t launch(ncclComm_t comm, cudaStream_t stream, const Connections& needed,
                    const std::function<bool()>& kernel);

}  // namespace fake
