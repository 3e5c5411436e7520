#pragma once

#include <vector>

#include "backends/hierarchical/stages.h"
#include "backends/interface/scratch.h"

namespace rankwise::backends::hierarchical {

/// The small collectives in which the ranks of a host need the same data from the network. That
/// data passes through their leader once, together with the signatures.
class LeaderCollectives {
 public:
  explicit LeaderCollectives(Stages& stages) : stages_(stages), layout_(stages.layout()) {}

  /// Runs a Broadcast, an AllGather or a reduction.
  void run(const Collective& call);

 private:
  void broadcast(const Collective& call);
  void all_gather(const Collective& call);
  /// These serve both AllReduce and Reduce.
  void reduce(const Collective& call);
  void reduce_widened(const Collective& call);
  void reduce_scatter(const Collective& call);

  /// Runs a step inside the host that moves bytes from one rank to another. Other hosts pass no
  /// bytes.
  void pass(const Signature& call, int from, int to, ConstBytes source, Bytes target,
            std::size_t bytes);

  Stages& stages_;
  const HostLayout& layout_;
  Scratch staging_;
  Scratch wide_;
  std::vector<ConstBytes> sends_;
  std::vector<Bytes> receives_;
  std::vector<Bytes> places_;
};

}  // namespace rankwise::backends::hierarchical
