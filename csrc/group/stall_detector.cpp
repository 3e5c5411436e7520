#include "group/stall_detector.h"

#include <fmt/format.h>

#include <set>

#include "base/log.h"
#include "base/text.h"
#include "group/error_messages.h"

namespace rankwise::group {

using diagnostics::Wait;
using diagnostics::WaitGraph;

void StallDetector::check_timeout(Stall& stall, Seconds timeout,
                                  const std::function<Failure()>& describe) {
  constexpr Seconds kWarnAfter{60};
  if (!stall.since) stall.since = Clock::now();
  const Seconds waited = Clock::now() - *stall.since;
  const Seconds limit = or_default(timeout);
  const bool expired = waited >= limit;
  if (!expired && (stall.warned || waited < kWarnAfter)) return;

  stall.warned = true;
  Failure failure = describe();
  follow_chain(failure);
  if (!failure.ranks.empty()) failure.message += report_user_lines(client_, failure.ranks);
  const Identity& group = client_.identity();
  failure.message =
      fmt::format("rank {} on group \"{}\" has waited {:g} s in {}", group.global_rank(), group.id,
                  (expired ? limit : kWarnAfter).count(), failure.message);
  if (!expired) return log::write(log::Warning, failure.message);
  failure.message +=
      "\nCheck that every rank makes the same calls, or raise the timeout if one is only slow.";
  errors_.fail(failure).raise();
}

void StallDetector::register_wait(Stall& stall, const std::function<Wait()>& describe) {
  constexpr Seconds kRegisterAfter{0.01};
  if (!stall.since) stall.since = Clock::now();
  if (Clock::now() - *stall.since < kRegisterAfter) return;
  const auto registration = std::make_shared<Registration>(Registration{describe(), is_worker()});
  const std::lock_guard lock(mutex_);
  stall.registration = registration;
  std::erase_if(registrations_, [](const auto& each) { return each.expired(); });
  registrations_.push_back(registration);
}

void StallDetector::check_collective(Stall& stall, const Signature& call, Seconds timeout,
                                     const std::function<std::vector<PendingRank>()>& pending) {
  const bool had_failed = errors_.failed();
  const ErrorState::Departures left = errors_.departures();
  const std::vector<PendingRank> awaited = pending();
  if (awaited.empty()) return;
  if (had_failed) errors_.failure().raise();
  // A rank that refused the call may have left since, and then the refusal is the cause.
  mismatches_.require_not_refused(call);

  std::vector<int> needed;
  std::vector<int> gone;
  for (const auto& each : awaited) {
    needed.push_back(each.rank);
    if (left.contains(each.rank)) gone.push_back(each.rank);
  }
  if (!gone.empty())
    errors_.fail_locally(errors_.peer_left_error(left, gone, numbered(call))).raise();
  errors_.check_interrupt();

  const Identity& group = client_.identity();
  const bool indirect = awaited.front().indirect;
  register_wait(stall, [&] {
    if (indirect) return Wait{numbered(call), RankRuns::of(group.global_ranks), call.sequence};
    return Wait{numbered(call), RankRuns::of(group.to_global(needed))};
  });
  check_timeout(stall, timeout, [&] {
    const auto late = indirect ? behind(call) : awaited;
    return report_absence(client_, call, late.empty() ? awaited : late);
  });
}

coordinator::Payloads StallDetector::barrier(std::string_view name, std::string payload,
                                             Seconds timeout, const std::function<void()>& check) {
  const Identity& group = client_.identity();
  const Deadline deadline(or_default(timeout));
  const auto coordinator = client_.coordinator();  // It is null only once the group has failed.
  Stall stall;
  const auto before_sleep = [&] {
    errors_.check_wait();
    register_wait(stall, [&] { return Wait{"the set-up", RankRuns::of(group.global_ranks)}; });
    if (check) check();
  };
  before_sleep();
  try {
    return coordinator->barrier(
        {fmt::format("{}: {}", group.id, name), group.rank, group.size(), std::move(payload)},
        deadline, before_sleep);
  } catch (const TimeoutError& error) {
    errors_.require_healthy();
    if (error.ranks().empty()) throw;
    Failure failure =
        report_absence_in_set_up(client_, error.ranks(), group.id, deadline.timeout());
    follow_chain(failure);
    failure.raise();
  }
}

void StallDetector::follow_chain(Failure& timeout) const {
  const int me = client_.identity().global_rank();
  if (timeout.ranks.empty() || std::ranges::count(timeout.ranks, me) > 0) return;
  const WaitGraph::Chain chain = WaitGraph(client_.query(Query::Waits)).follow(me, timeout.ranks);

  // A rank may have timed out and left while the others were asked, and then its error says more.
  const ErrorState::Departures left = errors_.departures();
  std::set<int> blamed(chain.cycle.begin(), chain.cycle.end());
  for (const int rank : chain.ends) {
    const auto departure = left.find(client_.rank_of(rank).value_or(-1));
    if (departure != left.end() && departure->second && !departure->second->ranks.empty()) {
      blamed.insert(departure->second->ranks.begin(), departure->second->ranks.end());
    } else {
      blamed.insert(rank);
    }
  }
  blamed.erase(me);
  if (blamed.empty() || (chain.steps.empty() && std::ranges::equal(blamed, timeout.ranks))) return;
  timeout.ranks.assign(blamed.begin(), blamed.end());
  timeout.message +=
      report_chain(chain, client_.name_global(chain.cycle.empty() ? timeout.ranks : chain.cycle));
}

bool StallDetector::is_deadlocked() const {
  const int me = client_.identity().global_rank();
  const WaitGraph graph(client_.query(Query::Waits));
  return !graph.follow(me, graph.needed_by(me)).cycle.empty();
}

std::vector<PendingRank> StallDetector::behind(const Signature& call) const {
  const Identity& group = client_.identity();
  const auto answers = client_.query(Query::Progress);
  std::vector<PendingRank> late;
  for (int rank = 0; rank < group.size() && !answers.empty(); ++rank) {
    const auto found = answers.find(group.global_ranks[rank]);
    if (found == answers.end()) {
      late.push_back({rank, std::nullopt, true});
      continue;
    }
    const auto last = decode<Signature>(found->second);
    if (static_cast<std::int32_t>(call.sequence - last.sequence) <= 0) continue;
    late.push_back({rank, last == Signature{} ? std::nullopt : std::optional(last)});
  }
  return late;
}

std::vector<int> StallDetector::behind_on_gpu(const Signature& call) const {
  const Identity& group = client_.identity();
  const auto answers = client_.query(Query::Progress);
  std::vector<int> late;
  for (int rank = 0; rank < group.size(); ++rank) {
    std::uint32_t reached = rank == group.rank ? reached_on_gpu_.load() : 0;
    if (const auto found = answers.find(group.global_ranks[rank]); found != answers.end()) {
      Signature entered;
      Reader(found->second).read(entered, reached);
    }
    if (static_cast<std::int32_t>(call.sequence - reached) > 0) late.push_back(rank);
  }
  return late;
}

void StallDetector::entered(const Signature& call) {
  const std::lock_guard lock(mutex_);
  entered_ = call;
}

void StallDetector::keep_waits() {
  const std::lock_guard lock(mutex_);
  timed_out_ = waits_locked();
  timed_out_expiry_ = Deadline(RecentFailure::kLifetime);
}

std::vector<Wait> StallDetector::waits_locked() const {
  if (errors_.failed()) return timed_out_expiry_.passed() ? std::vector<Wait>{} : timed_out_;
  std::vector<Wait> waits;
  for (const auto& each : registrations_) {
    const auto live = each.lock();
    if (live && (!live->by_worker || blocked_ > 0)) waits.push_back(live->wait);
  }
  return waits;
}

std::string StallDetector::answer(Query query) const {
  const std::lock_guard lock(mutex_);
  if (query == Query::Progress) return encode(entered_, reached_on_gpu_.load());
  const diagnostics::GroupWaits part{client_.identity().id, entered_.sequence, waits_locked()};
  return part.entered == 0 && part.waits.empty() ? "" : encode(part);
}

}  // namespace rankwise::group
