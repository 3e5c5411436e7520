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

/// Puts transfers on GPU streams, one after another. It checks nothing between ranks: the group
/// compares the calls on its Backend. All methods throw Error for a failure, and the GPU is current
/// on the calling thread.
///
/// One thread at a time uses it, except that check() and end() may come from another at any time.
/// end() ends every wait for a peer.
class GpuBackend {
 public:
  virtual ~GpuBackend() = default;

  /// Throws DTypeError if it cannot do this reduction.
  virtual void require(OpKind kind, const Arithmetic& arithmetic) const = 0;

  /// Ranks for which this is equal share a GPU, and cannot join each other.
  virtual std::string place(std::string_view gpu_uuid) const = 0;

  /// Rank 0 calls it, and all ranks pass the result to join(), which waits for them all.
  virtual std::string make_unique_id() = 0;
  virtual void join(int rank, int size, std::string_view unique_id) = 0;

  /// Connections are made on first use. Unless the call is known to have its connections, its
  /// launch may wait on the host until the peers launch it too.
  virtual bool is_connected(const Collective& call) const = 0;
  virtual void launch(const Collective& call, void* stream) = 0;
  /// The messages make progress together. The first to or from each peer waits for that peer.
  virtual void launch(std::span<const GpuMessage> messages, void* stream) = 0;

  /// Throws for an error in work that was launched earlier. It does not wait.
  virtual void check() = 0;

  /// Lets go of everything. Unless `orderly`, work on the streams ends at once, with undefined
  /// outputs here and on the peers. It blocks for as long as a graph that captured a launch exists.
  virtual void end(bool orderly) noexcept = 0;
};

}  // namespace rankwise::backends
