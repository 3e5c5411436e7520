// How some of a group's ranks make a group of their own.

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "group/checks.h"
#include "group/core.h"

namespace rankwise::group {
namespace {

/// `members` are ranks of the parent, this one among them.
Identity part_of(const Identity& parent, std::string id, const std::vector<int>& members) {
  Identity group{std::move(id), 0, {}};
  for (const int rank : members) {
    if (rank == parent.rank) group.rank = group.size();
    group.global_ranks.push_back(parent.global_ranks[rank]);
  }
  return group;
}

}  // namespace

std::shared_ptr<Core> Core::split(std::optional<std::int64_t> color, std::int64_t key,
                                  std::uint8_t kind, std::uint64_t checksum) {
  origin_.require_same_process("group");
  require_free_thread();
  struct Wish {
    std::int64_t joins, color, key;
  };
  const Identity& parent = identity();
  const auto run_as_split = [&](const Op& op) {
    backends::Signature signature = check_collective(op, parent);
    signature.kind = kind;
    return telling([&] { return sequencer_->run(op, signature); });
  };

  // The checksum has a step of its own, because in the next one the count gives the size.
  backends::Signature agreement{.count = checksum, .dtype = DType::UInt8, .kind = kind};
  if (checksum != 0) sequencer_->run(Op::barrier(), agreement);
  const Wish mine{color ? 1 : 0, color.value_or(0), key};
  std::vector<Wish> wishes(parent.size());
  const std::uint64_t call = run_as_split(Op::all_gather({&mine, 1}, wishes));

  std::shared_ptr<Core> child;
  if (color) {
    std::vector<int> members;
    for (int rank = 0; rank < parent.size(); ++rank) {
      if (wishes[rank].joins != 0 && wishes[rank].color == *color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank].key; });
    const std::string id = fmt::format("{}/{}.{}", parent.id, call, *color);
    child = create(family_, part_of(parent, id, members));
  }
  try {
    // After this, all members listen for notices about the new group, so none can miss one.
    run_as_split(Op::barrier());
  } catch (...) {
    // The barrier may have passed on other members, who would wait for this one.
    if (child && health_.failed()) child->health_.fail(health_.failure());
    throw;
  }
  if (!child) return nullptr;
  child->connect();
  adopt(child);
  return child;
}

std::shared_ptr<Core> Core::subgroup(const std::vector<int>& members, Seconds timeout) {
  origin_.require_same_process("group");
  require_free_thread();
  require_healthy();
  Identity group = part_of(identity(), identity().id, members);
  constexpr std::size_t kMostInName = 8;
  group.id += members.size() <= kMostInName
                  ? fmt::format("[{}]", fmt::join(members, ","))
                  : fmt::format("[{},..,{}:{:x}]", members.front(), members.back(),
                                fingerprint(encode(members)));
  std::unique_lock lock(family_->mutex);
  if (const int count = ++namesakes_[group.id]; count > 1) group.id += fmt::format("#{}", count);
  lock.unlock();

  auto child = create(family_, std::move(group));
  child->set_timeout(timeout);
  // A member that has come cannot leave before this rank has connected too.
  const auto watch_parent = [&] {
    require_healthy();
    const Health::Departures left = health_.departures();
    std::vector<int> gone;
    std::ranges::copy_if(members, std::back_inserter(gone),
                         [&](int rank) { return left.contains(rank); });
    if (!gone.empty()) health_.deserted(left, gone, "subgroup()").raise();
  };
  try {
    // After this, all members listen for notices about the new group, so none can miss one.
    child->health_.meet("formed", {}, watch_parent);
  } catch (const Error&) {
    child->health_.fail(Failure::current()).raise();
  }
  child->connect();
  adopt(child);
  return child;
}

void Core::adopt(const std::shared_ptr<Core>& subgroup) {
  const std::lock_guard lock(family_->mutex);
  std::erase_if(*subgroups_, [](const auto& each) { return each.expired(); });
  subgroups_->push_back(subgroup);
  subgroup->subgroups_ = subgroups_;
}

}  // namespace rankwise::group
