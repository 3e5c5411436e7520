// How Health times a wait that has stalled, and finds out which ranks it is waiting for.

#include <fmt/core.h>

#include "base/log.h"
#include "base/text.h"
#include "group/health.h"
#include "group/reports.h"

namespace rankwise::group {
namespace {

constexpr Seconds kWarnAfter{60};

}  // namespace

void Health::watch_clock(backends::Stall& stall, const std::function<Failure()>& describe) {
  if (!stall.since) stall.since = Clock::now();
  const Seconds waited = Clock::now() - *stall.since;
  const Seconds limit = timeout();
  const bool expired = waited >= limit;
  if (!expired && (stall.warned || waited < kWarnAfter)) return;

  stall.warned = true;
  Failure failure = describe();
  failure.message = fmt::format("{} on group \"{}\" has waited {:g} s in {}",
                                format_ranks(to_global({identity_.rank})), identity_.id,
                                (expired ? limit : kWarnAfter).count(), failure.message);
  if (!expired) return log::write(log::Warning, failure.message);
  failure.message += "\nCheck that every rank makes the same calls, or raise the timeout.";
  fail(failure).raise();
}

void Health::stalled(backends::Stall& stall, const backends::Signature& call,
                     const std::function<std::vector<backends::Absentee>()>& absent) {
  const bool had_failed = failed();
  const Departures left = departures();
  const std::vector<backends::Absentee> absentees = absent();
  if (absentees.empty()) return;
  if (had_failed) failure_.raise();

  std::vector<int> gone;
  for (const auto& absentee : absentees) {
    if (left.contains(absentee.rank)) gone.push_back(absentee.rank);
  }
  if (!gone.empty()) give_up(deserted(left, gone, numbered(call))).raise();
  check_interrupt();
  watch_clock(stall, [&] {
    const auto behind = absentees.front().relays ? call_roll(call) : absentees;
    return report_absence(*this, call, behind.empty() ? absentees : behind);
  });
}

void Health::entered(const backends::Signature& call) {
  const std::lock_guard lock(mutex_);
  entered_ = call;
}

std::string Health::answer(store::Question question, const std::string& group) const {
  if (question != store::Question::Progress || group != identity_.id) return {};
  const std::lock_guard lock(mutex_);
  return encode(entered_, reached_on_gpu_.load());
}

std::vector<backends::Absentee> Health::call_roll(const backends::Signature& call) const {
  const auto store = membership();
  const auto answers = store ? store->call_roll(identity_.id) : std::map<int, std::string>{};
  std::vector<backends::Absentee> behind;
  for (int rank = 0; rank < identity_.size() && !answers.empty(); ++rank) {
    const auto found = answers.find(identity_.global_ranks[rank]);
    if (found == answers.end()) {
      behind.push_back({rank, std::nullopt, true});
      continue;
    }
    const auto last = decode<backends::Signature>(found->second);
    if (static_cast<std::int32_t>(call.sequence - last.sequence) <= 0) continue;
    behind.push_back({rank, last == backends::Signature{} ? std::nullopt : std::optional(last)});
  }
  return behind;
}

std::vector<int> Health::behind_on_gpu(const backends::Signature& call) const {
  const auto store = membership();
  const auto answers = store ? store->call_roll(identity_.id) : std::map<int, std::string>{};
  std::vector<int> behind;
  for (int rank = 0; rank < identity_.size(); ++rank) {
    std::uint32_t reached = rank == identity_.rank ? reached_on_gpu_.load() : 0;
    if (const auto found = answers.find(identity_.global_ranks[rank]); found != answers.end()) {
      Reader in(found->second);
      in.get<backends::Signature>();
      reached = in.get<std::uint32_t>();
    }
    if (static_cast<std::int32_t>(call.sequence - reached) > 0) behind.push_back(rank);
  }
  return behind;
}

}  // namespace rankwise::group
