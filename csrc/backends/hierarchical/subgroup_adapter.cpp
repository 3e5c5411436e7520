#include "backends/hierarchical/subgroup_adapter.h"

#include <algorithm>

namespace rankwise::backends::hierarchical {

SubgroupAdapter::SubgroupAdapter(const Setup& group, std::string name, std::vector<int> members)
    : monitor_(group.monitor),
      oob_(group.oob),
      name_(std::move(name)),
      members_(std::move(members)) {}

int SubgroupAdapter::index_of(int rank) const {
  return static_cast<int>(std::ranges::lower_bound(members_, rank) - members_.begin());
}

Setup SubgroupAdapter::setup(const Setup& group) {
  return {index_of(group.rank),
          static_cast<int>(members_.size()),
          *this,
          *this,
          group.timeout,
          [this, &group](std::string_view label) { return group.sign(encode(name_, label)); },
          group.barrier,
          group.check};
}

void SubgroupAdapter::stalled(Stall& stall, const Signature& call,
                              const std::function<std::vector<PendingRank>()>& absent) {
  monitor_.stalled(stall, call, [&] {
    std::vector<PendingRank> pending_ranks = absent();
    for (PendingRank& each : pending_ranks) each = {members_[each.rank], std::nullopt, true};
    return pending_ranks;
  });
}

void SubgroupAdapter::compare(std::span<const Signature> calls) {
  if (!are_compatible(calls)) throw Mismatch{{calls.begin(), calls.end()}};
  unequal_.assign(calls.begin(), calls.end());
}

void SubgroupAdapter::connection_failed(int rank, Failure::Kind kind, std::string_view verb,
                                        std::string_view details) {
  monitor_.connection_failed(members_[rank], kind, verb, details);
}

void SubgroupAdapter::write(int rank, const std::string& topic, std::string_view text) {
  oob_.write(members_[rank], encode(name_, topic), text);
}

void SubgroupAdapter::listen(const std::string& topic, Reader reader) {
  if (!reader) return oob_.listen(encode(name_, topic), nullptr);
  oob_.listen(encode(name_, topic),
              [this, reader = std::move(reader)](int sender, std::string text) {
                reader(index_of(sender), std::move(text));
              });
}

}  // namespace rankwise::backends::hierarchical
