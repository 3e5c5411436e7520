#pragma once

#include <string>
#include <utility>
#include <vector>

#include "backends/interface/backend.h"

namespace rankwise::backends::hierarchical {

/// Presents some of a group's ranks to a backend as if they were the whole group.
class SubgroupAdapter final : private Monitor, private OobChannel {
 public:
  /// Thrown when the members differ. The group has not failed yet, as only a report that covers all
  /// its ranks can say who is in the minority.
  struct Mismatch {
    std::vector<Signature> calls;
  };

  /// `members` is ascending, and `name` differs from that of the group's other adapters.
  SubgroupAdapter(const Setup& group, std::string name, std::vector<int> members);

  /// The result refers to `group`. Its barriers span the whole group, so every rank must use the
  /// same ones.
  Setup setup(const Setup& group);

  /// Returns the members' calls if they were compatible but not equal, and forgets them.
  std::vector<Signature> take_unequal() { return std::exchange(unequal_, {}); }

 private:
  int index_of(int rank) const;

  void stalled(Stall& stall, const Signature& call,
               const std::function<std::vector<PendingRank>()>& absent) override;
  void compare(std::span<const Signature> calls) override;
  void entered(const Signature& /*call*/) override {}
  bool gone(int rank) const override { return monitor_.gone(members_[rank]); }
  void connection_failed(int rank, Failure::Kind kind, std::string_view verb,
                         std::string_view details) override;

  void write(int rank, const std::string& topic, std::string_view text) override;
  void listen(const std::string& topic, Reader reader) override;

  Monitor& monitor_;
  OobChannel& oob_;
  std::string name_;
  std::vector<int> members_;
  std::vector<Signature> unequal_;
};

}  // namespace rankwise::backends::hierarchical
