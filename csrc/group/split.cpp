#include "group/split.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/text.h"
#include "group/await_members.h"
#include "group/checks.h"
#include "group/group_impl.h"

namespace rankwise::group {
namespace {

void check_members(const char* call, const std::vector<int>& ranks, const Identity& group) {
  if (ranks.empty()) throw std::invalid_argument(fmt::format("{} needs at least one rank", call));
  const std::string role = fmt::format("a rank for {}", call);
  std::vector<bool> listed(group.size());
  for (const int member : ranks) {
    check_rank(role, member, group);
    if (listed[member]) {
      throw std::invalid_argument(fmt::format("{} has rank {} twice", call, member));
    }
    listed[member] = true;
  }
}

/// `members` are ranks of the parent, and include this one.
Identity part_of(const Identity& parent, std::string id, const std::vector<int>& members) {
  Identity group{std::move(id), 0, {}, {}};
  for (const int rank : members) {
    if (rank == parent.rank) group.rank = group.size();
    group.global_ranks.push_back(parent.global_ranks[rank]);
    group.hosts.push_back(parent.hosts[rank]);
  }
  return group;
}

/// All ranks of the group call it, each with the members of its own part, or with none.
std::shared_ptr<GpuOrigin> split_gpus(GroupImpl& group, GpuOrigin& origin,
                                      const std::vector<int>& members) {
  ErrorState& errors = group.context.errors;
  const auto place = std::ranges::find(members, group.identity().rank) - members.begin();
  try {
    return origin.split(members.empty() ? -1 : members.front(), static_cast<int>(place),
                        group.context);
  } catch (const Error& error) {
    errors.abort(fmt::format("could not split its NCCL communicator: {}", error.what())).raise();
  }
}

/// `kind` goes into the signature of each step. The ranks also compare `checksum`, unless it is 0.
std::shared_ptr<GroupImpl> split_as(GroupImpl& group, std::optional<std::int64_t> color,
                                    std::int64_t key, std::uint8_t kind, std::uint64_t checksum) {
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  struct Choice {
    std::int64_t joins, color, key, can_split_gpus;
  };
  const Identity& parent = group.identity();
  const auto run_step = [&](const Op& op) {
    Signature signature = check_collective(op, parent);
    signature.kind = kind;
    return group.sequencer->run(op, signature);
  };
  // The checksum needs a step of its own, because the next step's count is the size of its data.
  Signature same_list{.count = checksum, .dtype = DType::UInt8, .kind = kind};
  if (checksum != 0) group.sequencer->run(Op::barrier(), same_list);

  const std::shared_ptr<GpuOrigin> origin = group.gpu->origin();
  const bool can_split_gpus = origin && origin->communicator()->is_usable();
  const Choice mine{color ? 1 : 0, color.value_or(0), key, can_split_gpus ? 1 : 0};
  std::vector<Choice> choices(parent.size());
  const std::uint64_t call = run_step(Op::all_gather({&mine, 1}, choices));

  std::shared_ptr<GroupImpl> child;
  std::vector<int> members;
  if (color) {
    for (int rank = 0; rank < parent.size(); ++rank) {
      if (choices[rank].joins != 0 && choices[rank].color == *color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return choices[rank].key; });
    const std::string id = fmt::format("{}/{}.{}", parent.id, call, *color);
    child = GroupImpl::create(group.job, part_of(parent, id, members));
  }
  GpuAncestry ancestry{backends::GpuJoin::Split};
  try {
    if (std::ranges::all_of(choices, &Choice::can_split_gpus)) {
      ancestry.origin = split_gpus(group, *origin, members);
    }
    // After this step all members have subscribed to the new group's events, so none can miss one.
    run_step(Op::barrier());
  } catch (...) {
    // The barrier may have passed on other members, which would then wait for this one.
    const ErrorState& errors = group.context.errors;
    if (child && errors.failed()) child->context.errors.fail(errors.failure());
    throw;
  }
  if (!child) return nullptr;
  child->connect(std::move(ancestry));
  group.adopt(child);
  return child;
}

/// Waits for the members of a subgroup, and returns how many such subgroups they have made,
/// counting this one. The barrier's name does not count attempts, so a rank that has timed out any
/// number of times still meets one that comes for the first time.
int meet_members(GroupImpl& parent, const Identity& child, const std::vector<int>& members,
                 Seconds timeout, const std::function<void()>& check) {
  std::unique_lock lock(parent.subgroup_counters.mutex);
  SubgroupCounters::Counter& counter = parent.subgroup_counters.by_id[child.id];
  lock.unlock();

  const Deadline deadline(timeout);
  std::unique_lock turn(counter.mutex, std::defer_lock);
  const auto take_turn = [&] {
    check();
    return turn.try_lock();
  };
  if (!poll_until(deadline, take_turn)) {
    throw TimeoutError(fmt::format("another thread was still setting up group \"{}\" after {:g} s",
                                   child.id, timeout.count()));
  }
  // A rank that was interrupted just as an earlier barrier ended has counted one too few.
  const std::string count = counter.count > 0 ? encode(counter.count) : "";
  for (const auto& [index, theirs] :
       barrier_among(parent, members, child.id, count, deadline, check)) {
    counter.count = std::max(counter.count, decode<int>(theirs));
  }
  return ++counter.count;
}

}  // namespace

std::shared_ptr<GroupImpl> split(GroupImpl& parent, std::optional<std::int64_t> color,
                                 std::int64_t key) {
  return split_as(parent, color, key, Signature::kSplit, 0);
}

std::shared_ptr<GroupImpl> new_group(GroupImpl& parent, const std::vector<int>& ranks) {
  check_members("new_group", ranks, parent.identity());
  const auto place = std::ranges::find(ranks, parent.identity().rank);
  return split_as(parent, place != ranks.end() ? std::optional<std::int64_t>(0) : std::nullopt,
                  place - ranks.begin(), Signature::kNewGroup, fingerprint(encode(ranks)) | 1);
}

std::shared_ptr<GroupImpl> subgroup(GroupImpl& parent, const std::vector<int>& ranks,
                                    Seconds timeout) {
  const Identity& whole = parent.identity();
  check_members("subgroup", ranks, whole);
  if (std::ranges::count(ranks, whole.rank) == 0) {
    throw std::invalid_argument(
        fmt::format("only the listed ranks call subgroup, and rank {} is not one", whole.rank));
  }
  parent.fork_guard.require_same_process("group");
  require_not_reentrant();

  // A member that has arrived cannot leave before this rank has connected too.
  const auto check_parent = [&, &errors = parent.context.errors] {
    errors.report_if_failed();
    const ErrorState::Departures left = errors.departures();
    std::vector<int> gone;
    std::ranges::copy_if(ranks, std::back_inserter(gone),
                         [&](int rank) { return left.contains(rank); });
    if (!gone.empty()) errors.peer_left_error(left, gone, "subgroup()").raise();
  };
  parent.context.errors.report_if_failed();

  constexpr std::size_t kMostInName = 8;
  Identity identity = part_of(whole, whole.id, ranks);
  identity.id +=
      ranks.size() <= kMostInName
          ? fmt::format("[{}]", fmt::join(ranks, ","))
          : fmt::format("[{},..,{}:{:x}]", ranks.front(), ranks.back(), fingerprint(encode(ranks)));
  const int count = meet_members(parent, identity, ranks, timeout, check_parent);
  if (count > 1) identity.id += fmt::format("#{}", count);

  auto child = GroupImpl::create(parent.job, std::move(identity));
  child->context.stalls.set_timeout(timeout);
  try {
    // After this all members have subscribed to the new group's events, so none can miss one.
    child->context.stalls.barrier("formed", {}, timeout, check_parent);
  } catch (const Error&) {
    child->context.errors.fail(Failure::current()).raise();
  }
  child->connect();
  parent.adopt(child);
  return child;
}

}  // namespace rankwise::group
