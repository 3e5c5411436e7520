#include "group/grow.h"

#include <fmt/format.h>

#include "base/log.h"
#include "group/checks.h"
#include "group/group_impl.h"
#include "group/reconfigure.h"

namespace rankwise::group {
namespace {

using coordinator::MembershipResult;

/// While it exists, the coordinator waits for this rank in the rounds of one grow().
class Participation {
 public:
  Participation(coordinator::ClientPtr coordinator, std::string name, const MembershipResult& last)
      : coordinator_(std::move(coordinator)), name_(std::move(name)), last_(last) {
    if (!coordinator_) throw AbortedError("the group was closed while it was growing");
    coordinator_->hold(name_);
  }
  ~Participation() { coordinator_->opt_out(name_, last_.view.members); }
  Participation(const Participation&) = delete;
  Participation& operator=(const Participation&) = delete;

 private:
  coordinator::ClientPtr coordinator_;
  std::string name_;
  const MembershipResult& last_;
};

std::vector<int> members_of(const MembershipResult& result) {
  return result.view.members.expand(env::kMaxWorldSize);
}

/// Tries for as long as the view has all the `old` ranks, and a newcomer. Otherwise it returns
/// null.
std::shared_ptr<GroupImpl> form_larger(Reconfiguration& change, const std::string& name,
                                       const MembershipResult& last, const std::vector<int>& old,
                                       Seconds timeout) {
  while (!change.set_up_error()) {
    const std::vector<int> members = members_of(last);
    if (members.size() <= old.size() || !std::equal(old.begin(), old.end(), members.begin())) break;
    const auto id = fmt::format("{}.{}", name, last.view.epoch);
    if (auto larger = change.try_to_form(id, timeout)) return larger;
  }
  return nullptr;
}

/// One small collective, since the ranks hear of a newcomer at different times.
std::optional<std::uint64_t> agree_on_newcomers(GroupImpl& group) {
  std::uint8_t waiting = group.job->newcomers_wait() ? 1 : 0;
  const Op op = Op::all_reduce({&waiting, 1}, ReduceOp::Max);
  Signature signature = check_collective(op, group.identity());
  signature.kind = Signature::kGrow;
  const std::uint64_t call = group.sequencer->run(op, signature);
  return waiting != 0 ? std::optional(call) : std::nullopt;
}

/// The group's own error comes first, since that says why a rank is missing.
void require_all_members(GroupImpl& group, const MembershipResult& last) {
  ErrorState& errors = group.context.errors;
  errors.require_healthy();
  std::vector<int> missing = group.identity().global_ranks;
  std::erase_if(missing, [&](int rank) { return last.view.members.contains(rank); });
  if (missing.empty()) return;
  std::ranges::sort(missing);
  errors
      .fail({last.late.empty() ? Failure::PeerLost : Failure::Timeout,
             fmt::format("{} did not finish grow() on group \"{}\"",
                         group.context.client.name_global(missing), group.identity().id),
             missing})
      .raise();
}

std::shared_ptr<GroupImpl> admit(GroupImpl& group, std::uint64_t call, Seconds timeout) {
  const Identity& old = group.identity();
  const auto name = fmt::format("{}/grown{}", Reconfiguration::stem_of(old.id), call);
  MembershipResult last{{0, RankRuns::of(old.global_ranks), {}}, {}, {}};
  const Participation participation(group.job->coordinator(), name, last);
  Reconfiguration change(group.job, name, old.global_rank(), last,
                         [&] { require_open(group, "grow"); });
  const Seconds for_members = group.context.stalls.timeout();
  change.limit_newcomers(timeout);
  change.descend_from({backends::GpuJoin::Grow, group.gpu->origin(), old.global_ranks, true});
  // A rank may have failed in the collective, and would never come. In the later rounds this
  // group's failure must not end the wait, since the others may have got the reply.
  change.begin(for_members, coordinator::MembershipRequest::Admit,
               [&] { group.context.errors.require_healthy(); });
  auto larger = form_larger(change, name, last, old.global_ranks, for_members);
  if (!larger) require_all_members(group, last);
  group.job->recent_failure->set(std::nullopt);  // A newcomer's failure concerns no other group.
  if (change.set_up_error() && old.rank == 0) {
    log::write(log::Warning, fmt::format("group \"{}\" goes on without its newcomers: {}", old.id,
                                         change.set_up_error()->message));
  }
  return larger;
}

}  // namespace

std::shared_ptr<GroupImpl> grow(GroupImpl& group, std::optional<Seconds> timeout) {
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  if (timeout && !(timeout->count() > 0)) {
    throw std::invalid_argument("timeout must be above 0 seconds");
  }
  const auto call = agree_on_newcomers(group);
  if (!call) return nullptr;
  try {
    auto larger = admit(group, *call, timeout.value_or(group.context.stalls.timeout()));
    if (larger && !group.is_root()) group.adopt(larger);
    return larger;
  } catch (const Error&) {
    group.context.errors.fail(Failure::current()).raise();
  } catch (...) {
    // The others may have the larger group, so this rank must not shrink the old one by itself.
    group.context.errors.abort("was interrupted");
    group.advance(GroupImpl::State::ShrinkInterrupted);
    throw;
  }
}

std::shared_ptr<GroupImpl> enter(const std::shared_ptr<JobContext>& job,
                                 const coordinator::Admittance& admittance) {
  // The job must stay open between the attempts, when it has no group.
  const std::shared_ptr<void> open(job->add_group().get(),
                                   [&](void*) { job->remove_group(false); });
  MembershipResult last{admittance.job.view, {}, {}, admittance.term};
  std::vector<int> old = members_of(last);
  old.resize(old.size() - std::min<std::size_t>(old.size(), admittance.newcomers));
  const Participation participation(job->coordinator(), admittance.group, last);
  const auto check = [deadline = Deadline(job->timeout)] {
    if (deadline.passed()) throw RendezvousError("the job's ranks did not finish grow() in time");
  };
  Reconfiguration change(job, admittance.group, admittance.rank, last, check);
  change.descend_from({.way = backends::GpuJoin::Grow, .keeps_origin = true});
  std::shared_ptr<GroupImpl> larger;
  try {
    // The job's ranks set the limits. A shorter one from here could leave one of them out.
    larger = form_larger(change, admittance.group, last, old, Seconds::max());
  } catch (const PeerLostError&) {
    return nullptr;
  }
  if (const auto& error = change.set_up_error()) error->raise();
  job->recent_failure->set(std::nullopt);
  return larger;
}

}  // namespace rankwise::group
