#pragma once

#include "backends/hierarchical/host_layout.h"
#include "backends/hierarchical/subgroup_adapter.h"
#include "backends/interface/backend.h"

namespace rankwise::backends::hierarchical {

/// The two levels that a call passes through: inside the host, and between the leaders.
///
/// Every call begins with exactly one step inside, one between, and one inside again, whatever its
/// arguments. So a rank has heard that all agree when its third step begins to write, and a leader
/// when its second does. The first must write no output.
class Stages {
 public:
  /// `inter_host` is null unless this rank leads.
  Stages(const HostLayout& layout, Monitor& monitor, SubgroupAdapter& host, Backend& intra_host,
         Backend* inter_host)
      : layout_(layout),
        monitor_(monitor),
        host_(host),
        intra_host_(intra_host),
        inter_host_(inter_host) {}

  const HostLayout& layout() const { return layout_; }

  void intra_host(const Collective& step);
  /// Does nothing unless this rank leads.
  void inter_host(const Collective& step);

 private:
  /// `here` has the calls of this host's ranks.
  [[noreturn]] void report(const std::vector<Signature>& here);

  const HostLayout& layout_;
  Monitor& monitor_;
  SubgroupAdapter& host_;
  Backend& intra_host_;
  Backend* inter_host_;
  /// The calls of this host's ranks in the last step inside, unless they were equal.
  std::vector<Signature> unequal_;
};

}  // namespace rankwise::backends::hierarchical
