#pragma once

#include <vector>

#include "backends/hierarchical/stages.h"
#include "backends/interface/scratch.h"

namespace rankwise::backends::hierarchical {

/// The collectives in which the ranks of a host share what crosses the network: it passes through
/// their leader once, a chunk at a time.
class LeaderCollectives {
 public:
  explicit LeaderCollectives(Stages& stages) : stages_(stages), layout_(stages.layout()) {}

  void broadcast(const Collective& call);
  void all_gather(const Collective& call);
  /// AllReduce and Reduce.
  void reduce(const Collective& call);
  void reduce_scatter(const Collective& call);

 private:
  void gather_chunk(const Collective& call, std::size_t at, std::size_t size);
  void reduce_chunk(const Collective& call);
  void scatter_chunk(const Collective& call, std::size_t at, std::size_t size);

  /// A step inside the host in which only one rank's bytes move, to one other rank. On other hosts
  /// give it no bytes.
  void pass(const Signature& call, int from, int to, ConstBytes source, Bytes target,
            std::size_t bytes);

  Stages& stages_;
  const HostLayout& layout_;
  Scratch stage_;
  Scratch wide_;
  std::vector<ConstBytes> sends_;
  std::vector<Bytes> receives_;
  std::vector<Bytes> places_;
};

}  // namespace rankwise::backends::hierarchical
