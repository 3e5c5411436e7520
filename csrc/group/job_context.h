#pragma once

#include <memory>
#include <string>

#include "backends/interface/backend.h"
#include "backends/interface/gpu_backend.h"
#include "group/error_state.h"

namespace rankwise::group {

/// What the first group of a job shares with those split from it. It is implemented where the
/// concrete backends are known.
class Job {
 public:
  /// What becomes of a call on GPU buffers.
  enum GpuRoute : std::uint8_t { Direct, ThroughHost, NoGpu };

  virtual ~Job() = default;

  /// Only until leave().
  virtual std::shared_ptr<store::CoordinatorClient> coordinator() const = 0;

  /// Where this rank listens. Throws AbortedError after leave().
  virtual std::string address() const = 0;

  /// Collective among the group's ranks.
  virtual std::unique_ptr<backends::Backend> make_backend(const Identity& group,
                                                          const backends::Setup& setup) = 0;

  /// For the Direct route. Both throw Error if there is no GPU to use.
  virtual std::unique_ptr<backends::GpuBackend> make_gpu_backend() = 0;
  virtual int gpu_index() = 0;

  /// A number that is equal for the global ranks of one host.
  virtual int host_of(int rank) const = 0;

  /// Called when the job's last group here has closed. A store that this process hosts stays up
  /// for the other ranks; only briefly if the job has `failed`. An interrupt ends that wait.
  virtual void leave(bool failed) = 0;

  Seconds timeout{};
  GpuRoute gpu_route = Direct;
  /// If set, groups connect their GPUs as they are made, and this is the name of their backend.
  std::string gpu_backend;
  std::string master_addr;
  int master_port = 0;
};

}  // namespace rankwise::group
