#pragma once

#include "backends/interface/gpu_backend.h"
#include "group/error_state.h"

namespace rankwise::group {

/// What all the groups of one job share in this process. csrc/init implements it, because only that
/// layer knows the concrete backends.
class JobContext {
 public:
  /// What becomes of a call on GPU buffers.
  enum GpuRoute : std::uint8_t { Direct, ThroughHost, NoGpu };

  virtual ~JobContext() = default;

  /// Returns null once the job's last group here has closed.
  virtual coordinator::ClientPtr coordinator() const = 0;
  /// The IP address on which this rank listens. Throws AbortedError once the job is closed.
  virtual std::string address() const = 0;

  /// Whether this rank has heard that a newcomer waits. A job of one rank lets newcomers find it
  /// only from the first such question on.
  virtual bool newcomers_wait() = 0;

  /// Counts a group as open, and returns the coordinator. Throws AbortedError if the job is closed.
  virtual coordinator::ClientPtr add_group() = 0;
  /// After the last group, this process leaves the job. A store that it hosts then stays up for the
  /// other ranks, though only briefly if any group `failed`. An interrupt ends that wait.
  virtual void remove_group(bool failed) = 0;

  /// All the group's ranks must call it.
  virtual std::unique_ptr<Backend> make_backend(const Identity& group,
                                                const backends::Setup& setup) = 0;
  /// These serve the Direct route. Both throw Error if there is no GPU to use.
  virtual std::unique_ptr<backends::GpuBackend> make_gpu_backend() = 0;
  virtual int gpu_index() = 0;

  Seconds timeout{};
  bool joined = false;  ///< Whether this process came as a newcomer.
  bool encrypts_arrays = true;
  GpuRoute gpu_route = Direct;
  /// If it is set, groups connect their GPUs as they are made, and report it as their backend.
  std::string gpu_backend;
  std::string master_addr;
  int master_port = 0;
  std::shared_ptr<RecentFailure> recent_failure = std::make_shared<RecentFailure>();
  /// For an independent group, the coordinator of the job that its ranks are a part of.
  std::weak_ptr<coordinator::CoordinatorClient> world_coordinator;
};

}  // namespace rankwise::group
