#pragma once

#include "backends/shm/shared_arrays.h"

namespace rankwise::backends::shm {

/// The collectives in which receivers read the senders' shared arrays where they lie. A call's last
/// step follows every rank's last read, so no rank returns while another still reads its array.
class DirectCollectives {
 public:
  DirectCollectives(StepBarrier& steps, const SharedArrays& arrays, Revocation& revocation)
      : steps_(steps), arrays_(arrays), revocation_(revocation) {}

  /// Begins with a step in which the ranks say where their arrays lie. If an input is private, all
  /// of them then return false, and have done nothing else.
  bool try_run(const Collective& call);

 private:
  /// What a rank publishes. The addresses of its parts follow it.
  struct alignas(SharedAddress) Places {
    bool inputs_are_shared;
    bool is_in_place;
  };

  bool find_arrays(const Collective& call);
  void copy(const Collective& call);
  void reduce_scatter(const Collective& call);
  void reduce(const Collective& call);
  /// Combines `out.size()` bytes of all inputs, from `at` on.
  void combine(const Collective& call, std::size_t at, Bytes out, std::byte* copy = nullptr,
               kernels::WriteMode copy_mode = {});

  StepBarrier& steps_;
  const SharedArrays& arrays_;
  Revocation& revocation_;
  std::vector<const std::byte*> inputs_;  ///< Each rank's part for this one.
  bool all_in_place_ = false;  ///< Whether the call is an AllReduce that overwrites all inputs.
};

}  // namespace rankwise::backends::shm
