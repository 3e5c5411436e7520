// How Health times a wait that has stalled, and finds out which ranks it is waiting for.

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "group/error_state.h"
#include "group/error_messages.h"

namespace rankwise::group {
namespace {

constexpr Seconds kWarnAfter{60};
constexpr Seconds kListAfter{0.01};

}  // namespace

void Health::watch_clock(backends::Stall& stall, const std::function<Failure()>& describe) {
  if (!stall.since) stall.since = Clock::now();
  const Seconds waited = Clock::now() - *stall.since;
  const Seconds limit = timeout();
  const bool expired = waited >= limit;
  if (!expired && (stall.warned || waited < kWarnAfter)) return;

  stall.warned = true;
  Failure failure = describe();
  follow_chain(failure);
  failure.message = fmt::format("{} on group \"{}\" has waited {:g} s in {}",
                                format_ranks(to_global({identity_.rank})), identity_.id,
                                (expired ? limit : kWarnAfter).count(), failure.message);
  if (!expired) return log::write(log::Warning, failure.message);
  failure.message += "\nCheck that every rank makes the same calls, or raise the timeout.";
  fail(failure).raise();
}

void Health::list_wait(backends::Stall& stall, const std::function<Wait()>& describe) {
  if (!stall.since) stall.since = Clock::now();
  if (Clock::now() - *stall.since < kListAfter) return;
  const auto listing = std::make_shared<Listing>(Listing{describe(), is_worker()});
  const std::lock_guard lock(mutex_);
  stall.listing = listing;
  std::erase_if(listings_, [](const auto& each) { return each.expired(); });
  listings_.push_back(listing);
}

std::vector<Wait> Health::waits_locked() const {
  if (failed()) return timed_out_expiry_.passed() ? std::vector<Wait>{} : timed_out_;
  std::vector<Wait> waits;
  for (const auto& each : listings_) {
    const auto listing = each.lock();
    if (listing && (!listing->by_worker || blocked_ > 0)) waits.push_back(listing->wait);
  }
  return waits;
}

void Health::follow_chain(Failure& timeout) const {
  const int me = identity_.global_rank();
  const auto store = coordinator();
  if (!store || timeout.ranks.empty() || std::ranges::count(timeout.ranks, me) > 0) return;
  const WaitGraph::Chain chain =
      WaitGraph(store->call_roll(store::Query::Waits)).follow(me, timeout.ranks);

  // A rank may have given up and left while the others were asked.
  const Departures left = departures();
  std::set<int> blamed(chain.cycle.begin(), chain.cycle.end());
  for (const int rank : chain.ends) {
    const auto member = local_ranks_.find(rank);
    const auto departure = member != local_ranks_.end() ? left.find(member->second) : left.end();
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
      report_chain(chain, name_global(chain.cycle.empty() ? timeout.ranks : chain.cycle));
}

bool Health::is_deadlocked() const {
  const int me = identity_.global_rank();
  const auto store = coordinator();
  if (!store) return false;
  const WaitGraph graph(store->call_roll(store::Query::Waits));
  return !graph.follow(me, graph.needed_by(me)).cycle.empty();
}

void Health::stalled(backends::Stall& stall, const backends::Signature& call,
                     const std::function<std::vector<backends::PendingRank>()>& absent) {
  const bool had_failed = failed();
  const Departures left = departures();
  const std::vector<backends::PendingRank> pending_ranks = absent();
  if (pending_ranks.empty()) return;
  if (had_failed) failure_.raise();

  // A rank that refused the call may have left since, and then the refusal is the cause.
  if (const Refusals refused = refusals(call.sequence); !refused.empty()) {
    fail(report_refusal(*this, call, refused)).raise();
  }

  std::vector<int> needed;
  std::vector<int> gone;
  for (const auto& pending_rank : pending_ranks) {
    needed.push_back(pending_rank.rank);
    if (left.contains(pending_rank.rank)) gone.push_back(pending_rank.rank);
  }
  if (!gone.empty()) give_up(deserted(left, gone, numbered(call))).raise();
  check_interrupt();
  list_wait(stall, [&] {
    if (!pending_ranks.front().indirect)
      return Wait{numbered(call), store::RankRuns::of(to_global(needed))};
    return Wait{numbered(call), store::RankRuns::of(identity_.global_ranks), call.sequence};
  });
  watch_clock(stall, [&] {
    const auto behind = pending_ranks.front().indirect ? call_roll(call) : pending_ranks;
    return report_absence(*this, call, behind.empty() ? pending_ranks : behind);
  });
}

void Health::entered(const backends::Signature& call) {
  const std::lock_guard lock(mutex_);
  entered_ = call;
}

std::string Health::answer(store::Query query, const std::string& group) const {
  const std::lock_guard lock(mutex_);
  if (query == store::Query::Waits) {
    const GroupWaits part{identity_.id, entered_.sequence, waits_locked()};
    return part.entered == 0 && part.waits.empty() ? "" : encode(part);
  }
  if (query != store::Query::Progress || group != identity_.id) return {};
  return encode(entered_, reached_on_gpu_.load());
}

std::vector<backends::PendingRank> Health::call_roll(const backends::Signature& call) const {
  const auto store = coordinator();
  const auto answers = store ? store->call_roll(store::Query::Progress, identity_.id)
                             : std::map<int, std::string>{};
  std::vector<backends::PendingRank> behind;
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
  const auto store = coordinator();
  const auto answers = store ? store->call_roll(store::Query::Progress, identity_.id)
                             : std::map<int, std::string>{};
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
