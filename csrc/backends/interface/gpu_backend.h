#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/interface/collective.h"

namespace rankwise::backends {

/// One send or receive between GPUs. It is not empty.
struct GpuMessage {
  bool sends;
  int peer;
  const void* data;
  std::size_t bytes;
};

/// A communicator that carries no data, so that a failed call leaves it whole. Its only use is to
/// make others, which saves their ranks a new rendezvous. The rules of GpuBackend hold here too.
class IdleCommunicator {
 public:
  virtual ~IdleCommunicator() = default;

  /// Whether it can make another. It does not wait.
  virtual bool is_usable() = 0;

  /// All its ranks call it. Those of equal color get a communicator for one GpuJoin::Split, in
  /// which they are ordered by `key`. A rank with a negative color gets null.
  virtual std::shared_ptr<IdleCommunicator> split(int color, int key) = 0;
  /// Rank 0 calls it before a GpuJoin::Grow, and all ranks pass the result.
  virtual std::string make_grow_id() = 0;

  virtual void abort() noexcept = 0;
};

/// How the ranks of a new communicator find each other. They must all choose the same way.
struct GpuJoin {
  enum Way : std::uint8_t {
    Afresh,  ///< By the result of GpuBackend::make_unique_id().
    Split,   ///< `source` is the result of IdleCommunicator::split().
    Shrink,  ///< They are the ranks of `source` that are not `excluded`.
    Grow,    ///< They are the ranks of `source`, and then newcomers, who have none.
  };

  Way way = Afresh;
  int rank = 0;
  int size = 0;
  std::string unique_id{};
  std::shared_ptr<IdleCommunicator> source{};
  std::vector<int> excluded{};
  /// Whether to keep an IdleCommunicator of these ranks. Shrink and Grow always do.
  bool keeps_idle = false;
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

  /// Whether this version has GpuJoin::Grow.
  virtual bool can_grow() const = 0;
  /// Rank 0 calls it, and all ranks pass the result to join().
  virtual std::string make_unique_id() = 0;
  /// Waits for all ranks. Returns the IdleCommunicator that is kept, if any, which end() then
  /// leaves alone.
  virtual std::shared_ptr<IdleCommunicator> join(const GpuJoin& how) = 0;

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
