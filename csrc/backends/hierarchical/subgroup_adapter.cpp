#include "backends/hierarchical/subgroup_adapter.h"

#include <algorithm>

namespace rankwise::backends::hierarchical {

Subset::Subset(const Setup& group, std::string name, std::vector<int> members)
    : monitor_(group.monitor),
      courier_(group.courier),
      name_(std::move(name)),
      members_(std::move(members)) {}

int Subset::index_of(int rank) const {
  return static_cast<int>(std::ranges::lower_bound(members_, rank) - members_.begin());
}

Setup Subset::setup(const Setup& group) {
  return {index_of(group.rank),
          static_cast<int>(members_.size()),
          *this,
          *this,
          group.timeout,
          [this, &group](std::string_view label) { return group.sign(encode(name_, label)); },
          group.meet,
          group.check};
}

void Subset::stalled(Stall& stall, const Signature& call,
                     const std::function<std::vector<Absentee>()>& absent) {
  monitor_.stalled(stall, call, [&] {
    std::vector<Absentee> absentees = absent();
    for (Absentee& each : absentees) each = {members_[each.rank], std::nullopt, true};
    return absentees;
  });
}

void Subset::compare(std::span<const Signature> calls) {
  if (!are_compatible(calls)) throw Differ{{calls.begin(), calls.end()}};
  unequal_.assign(calls.begin(), calls.end());
}

void Subset::cut_off(int rank, Failure::Kind kind, std::string_view trouble,
                     std::string_view details) {
  monitor_.cut_off(members_[rank], kind, trouble, details);
}

void Subset::write(int rank, const std::string& topic, std::string_view text) {
  courier_.write(members_[rank], encode(name_, topic), text);
}

void Subset::listen(const std::string& topic, Reader reader) {
  if (!reader) return courier_.listen(encode(name_, topic), nullptr);
  courier_.listen(encode(name_, topic),
                  [this, reader = std::move(reader)](int sender, std::string text) {
                    reader(index_of(sender), std::move(text));
                  });
}

}  // namespace rankwise::backends::hierarchical
