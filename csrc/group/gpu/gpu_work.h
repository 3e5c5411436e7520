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
    Launching,  ///< Only the caller touches the events.
    Launched,
    Untracked,  ///< It went into a graph, or its launch failed. The events say nothing.
  };

  GpuWork(gpu::Device& gpu, gpu::Stream stream, bool side)
      : device(gpu), callers(stream), on_side_stream(side) {}

  std::optional<void*> stream() const override { return callers; }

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
  /// For messages: what their two ends compare, in place of a signature.
  std::vector<TransferPtr> envelopes;
  std::atomic<State> state{Launching};
  gpu::Owned reached;
  gpu::Owned finished;
  /// The caller has gone on as if it had succeeded, and will not ask again.
  std::atomic<bool> returned{false};
};

using GpuWorkPtr = std::shared_ptr<GpuWork>;

}  // namespace rankwise::group
