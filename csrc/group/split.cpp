// How some of a group's ranks make a group of their own.

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "group/checks.h"
#include "group/group_impl.h"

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

std::shared_ptr<GroupImpl> GroupImpl::split(std::optional<std::int64_t> color, std::int64_t key,
                                  std::uint8_t kind, std::uint64_t checksum) {
  fork_guard_.require_same_process("group");
  require_not_reentrant();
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

  std::shared_ptr<GroupImpl> child;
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

std::shared_ptr<GroupImpl> GroupImpl::subgroup(const std::vector<int>& members, Seconds timeout) {
  fork_guard_.require_same_process("group");
  require_not_reentrant();
  require_healthy();
  Identity group = part_of(identity(), identity().id, members);
  constexpr std::size_t kMostInName = 8;
  group.id += members.size() <= kMostInName
                  ? fmt::format("[{}]", fmt::join(members, ","))
                  : fmt::format("[{},..,{}:{:x}]", members.front(), members.back(),
                                fingerprint(encode(members)));
  // A member that has come cannot leave before this rank has connected too.
  const auto watch_parent = [&] {
    require_healthy();
    const Health::Departures left = health_.departures();
    std::vector<int> gone;
    std::ranges::copy_if(members, std::back_inserter(gone),
                         [&](int rank) { return left.contains(rank); });
    if (!gone.empty()) health_.deserted(left, gone, "subgroup()").raise();
  };
  const int count = meet_members(group, members, timeout, watch_parent);
  if (count > 1) group.id += fmt::format("#{}", count);

  auto child = create(family_, std::move(group));
  child->set_timeout(timeout);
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

// The meeting's name does not count attempts, so a rank that has timed out any number of times
// still meets one that comes for the first time.
int GroupImpl::meet_members(const Identity& subgroup, const std::vector<int>& members, Seconds timeout,
                       const std::function<void()>& check) {
  std::unique_lock lock(family_->mutex);
  Namesakes& namesakes = namesakes_[subgroup.id];
  const auto coordinator = family_->job->coordinator();
  lock.unlock();
  if (!coordinator) throw AbortedError("the group was closed while it was being split");

  const Deadline deadline(timeout);
  std::unique_lock turn(namesakes.meeting, std::defer_lock);
  const auto take_turn = [&] {
    check();
    return turn.try_lock();
  };
  if (!poll_until(deadline, take_turn)) {
    throw TimeoutError(fmt::format("another thread was still setting up group \"{}\" after {:g} s",
                                   subgroup.id, timeout.count()));
  }
  try {
    // A rank that was interrupted as an earlier meeting ended has counted one too few.
    const std::string note = namesakes.count > 0 ? encode(namesakes.count) : "";
    const store::BarrierRequest attendance{subgroup.id, subgroup.rank, subgroup.size(), note};
    for (const auto& [index, theirs] : coordinator->meet(attendance, deadline, check)) {
      namesakes.count = std::max(namesakes.count, decode<int>(theirs));
    }
    return ++namesakes.count;
  } catch (const TimeoutError& error) {
    require_healthy();
    if (error.ranks().empty()) throw;
    std::vector<int> absent;
    for (const int index : error.ranks()) absent.push_back(members[index]);
    throw TimeoutError(fmt::format("{} did not take part in setting up group \"{}\" within {:g} s",
                                   health_.name(absent), subgroup.id, timeout.count()),
                       health_.to_global(absent));
  }
}

void GroupImpl::adopt(const std::shared_ptr<GroupImpl>& subgroup) {
  const std::lock_guard lock(family_->mutex);
  std::erase_if(*subgroups_, [](const auto& each) { return each.expired(); });
  subgroups_->push_back(subgroup);
  subgroup->subgroups_ = subgroups_;
}

}  // namespace rankwise::group
