#pragma once

#include <vector>

#include "backends/shm/step_barrier.h"

namespace rankwise::backends::shm {

/// The collectives that reduce. Every element is combined in rank order, by one call of a kernel,
/// so a result depends on neither the length nor the scheme.
class Reducer {
 public:
  explicit Reducer(StepBarrier& steps) : steps_(steps), sources_(steps.size()) {}

  /// AllReduce and Reduce.
  void reduce(const Collective& call);
  void reduce_scatter(const Collective& call);

 private:
  void reduce_whole(const Collective& call);
  void reduce_sliced(const Collective& call, std::size_t at, std::size_t size);

  /// Combines `size` bytes: ours from `mine`, and each other rank's from `source(rank)`.
  template <class Source>
  void combine(const Collective& call, Source source, const std::byte* mine, std::size_t size,
               std::byte* out, std::byte* copy = nullptr, kernels::WriteMode copy_mode = {});

  StepBarrier& steps_;
  std::vector<const std::byte*> sources_;
};

}  // namespace rankwise::backends::shm
