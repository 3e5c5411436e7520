#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "gpu/device.h"
#include "group/gpu/deferred_check.h"
#include "group/p2p/transfer.h"

namespace rankwise::group {

/// A collective or a batch of messages on a GPU. It is done when the GPU has finished it, and the
/// ranks are known to agree about it.
struct GpuWork final : DeferredCheck {
  enum State : std::uint8_t {
    Launching,  ///< Only the thread that launches it touches the events.
    Launched,
    Untracked,  ///< It went into a graph, or through the host. The events say nothing.
    Failed,     ///< Its launch failed.
  };

  GpuWork(gpu::Device& gpu, gpu::Stream stream, bool side, bool in_graph)
      : device(gpu), callers(stream), on_side_stream(side), captured(in_graph) {}

  std::optional<void*> stream() const override { return callers; }

  bool is_launched() const override { return state == Launched || state == Untracked; }

  /// The last step of a launch. A plain call is then in the order of the caller's stream.
  void return_to_caller() {
    if (on_side_stream) return;
    if (callers == gpu::per_thread_stream()) device.follow(callers, finished);
    returned = true;
  }

  int precede(void* stream) override {
    returned = true;
    if ((on_side_stream || stream != callers) && (!done() || state == Untracked)) {
      const gpu::Device::Scope scope(device);
      device.follow(stream, finished);
    }
    return -1;
  }

  gpu::Device& device;
  const gpu::Stream callers;
  const bool on_side_stream;  ///< Whether the caller's stream goes on without waiting for it.
  const bool captured;
  /// In an uneven call, these are the parts for each rank, or one for all, and from each rank.
  std::vector<ConstBytes> sends;
  std::vector<Bytes> receives;
  /// For a batch of messages, these are what their two ends compare in place of a signature.
  std::vector<TransferPtr> envelopes;
  std::atomic<State> state{Launching};
  bool is_with_launch_thread = false;  ///< Only the caller uses it.
  std::string launch_error;            ///< The launch thread writes it before the state Failed.
  gpu::Owned reached;
  gpu::Owned finished;
  /// Whether the caller has gone on as if the call had succeeded, and will not ask again.
  std::atomic<bool> returned{false};
};

using GpuWorkPtr = std::shared_ptr<GpuWork>;

}  // namespace rankwise::group
