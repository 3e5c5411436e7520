#pragma once

#include <span>
#include <string>
#include <string_view>

#include "backends/interface/collective.h"

namespace rankwise::backends {

/// One send or receive between GPUs. It is not empty.
struct GpuMessage {
  bool sends;
  int peer;
  const void* data;
  std::size_t bytes;
};

/// Puts a group's transfers on GPU streams. It checks nothing between ranks: the group compares the
/// calls on its Backend. No method waits for a peer, and all throw Error for a failure. The GPU is
/// current on the calling thread.
///
/// After join() or a launch, poll idle() until it is true. Only then is the work on its stream, and
/// may more be launched. idle() and end() may be called from another thread at any time.
class GpuBackend {
 public:
  virtual ~GpuBackend() = default;

  /// Throws DTypeError if it cannot do this reduction.
  virtual void require(OpKind kind, const Arithmetic& arithmetic) const = 0;

  /// Rank 0 makes what all ranks need to join.
  virtual std::string make_unique_id() = 0;
  virtual void join(int rank, int size, std::string_view unique_id) = 0;

  virtual void launch(const Collective& call, void* stream) = 0;
  /// The messages make progress together.
  virtual void launch(std::span<const GpuMessage> messages, void* stream) = 0;

  /// It also throws for an error in work that was launched earlier.
  virtual bool idle() = 0;

  /// Lets go of everything. Unless `orderly`, work on the streams ends at once, with undefined
  /// outputs here and on the peers. It blocks for as long as a graph that captured a launch exists.
  virtual void end(bool orderly) noexcept = 0;
};

}  // namespace rankwise::backends
