#include "group/reconfigure.h"

#include <fmt/format.h>

#include "base/log.h"
#include "base/text.h"
#include "group/group_impl.h"

namespace rankwise::group {

using coordinator::MembershipRequest;

void require_open(const GroupImpl& group, std::string_view verb) {
  if (!group.closed()) return;
  throw AbortedError(
      fmt::format("group \"{}\" was closed, so it cannot {}", group.identity().id, verb),
      {group.identity().global_rank()});
}

Reconfiguration::Reconfiguration(std::shared_ptr<JobContext> job, std::string name, int me,
                                 coordinator::MembershipResult& last, std::function<void()> check)
    : job_(std::move(job)),
      coordinator_(job_->coordinator()),
      name_(std::move(name)),
      me_(me),
      last_(last),
      check_(std::move(check)) {
  if (!coordinator_) throw AbortedError("the job was closed while its members were changing");
}

std::string Reconfiguration::stem_of(const std::string& id) {
  constexpr std::size_t kLongest = 48;
  if (id.size() <= kLongest) return id;
  return fmt::format("{}/~{:016x}", id.substr(0, std::min<std::size_t>(id.find('/'), 16)),
                     fingerprint(id));
}

void Reconfiguration::begin(Seconds timeout, MembershipRequest::Newcomers newcomers,
                            const std::function<void()>& check) {
  next_view(timeout, std::nullopt, newcomers, check);
}

std::shared_ptr<GroupImpl> Reconfiguration::try_to_form(const std::string& id, Seconds timeout) {
  auto successor = GroupImpl::create(job_, Identity::of(id, last_.view, me_));
  try {
    if (establish(*successor, timeout)) return successor;
  } catch (...) {
    // The coordinator may have counted this rank in, just before it gave up.
    GroupContext& context = successor->context;
    context.errors.fail({Failure::PeerLost,
                         context.client.own_name() + " did not finish the change of members",
                         {me_}});
    throw;
  }
  successor->advance(GroupImpl::State::Replaced);
  return nullptr;
}

bool Reconfiguration::establish(GroupImpl& successor, Seconds timeout) {
  if (!next_view(timeout, std::nullopt, MembershipRequest::Ignore, check_)) return false;
  StallDetector& stalls = successor.context.stalls;
  const Seconds usual = stalls.timeout();
  std::optional<Failure> error;
  try {
    stalls.set_timeout(std::min(usual, newcomer_timeout_));
    successor.connect(gpu_ancestry_);
    stalls.set_timeout(usual);
  } catch (const Error&) {
    error = successor.context.errors.fail(Failure::current());
  }
  if (!next_view(timeout, error, MembershipRequest::Enroll, check_)) return false;
  set_up_error_ = last_.error;
  return !set_up_error_;
}

bool Reconfiguration::next_view(Seconds timeout, const std::optional<Failure>& error,
                                MembershipRequest::Newcomers newcomers,
                                const std::function<void()>& check) {
  const coordinator::MembershipResult before = last_;
  last_ = coordinator_->next_view(
      {name_, before.view.epoch, before.view.members, timeout, error, newcomers, newcomer_timeout_},
      check);
  if (!last_.late.empty() && last_.view.members.bounds.front() == me_) {
    log::write(log::Warning, fmt::format("group \"{}\" goes on without {}, for not coming in time",
                                         name_, format_ranks(last_.late)));
  }
  return last_.view.members.bounds == before.view.members.bounds && last_.term == before.term;
}

}  // namespace rankwise::group
