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
class Levels {
 public:
  /// `between` is null unless this rank leads.
  Levels(const Layout& layout, Monitor& monitor, Subset& host, Backend& inside, Backend* between)
      : layout_(layout), monitor_(monitor), host_(host), inside_(inside), between_(between) {}

  const Layout& layout() const { return layout_; }

  void inside(const Collective& step);
  /// Does nothing unless this rank leads.
  void between(const Collective& step);

 private:
  /// `here` has the calls of this host's ranks.
  [[noreturn]] void report(const std::vector<Signature>& here);

  const Layout& layout_;
  Monitor& monitor_;
  Subset& host_;
  Backend& inside_;
  Backend* between_;
  /// The calls of this host's ranks in the last step inside, unless they were equal.
  std::vector<Signature> unequal_;
};

}  // namespace rankwise::backends::hierarchical
