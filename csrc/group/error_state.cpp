#include "group/error_state.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace rankwise::group {

using store::Notice;

namespace {

/// How long after an error a rank may still be on its way out because of it.
constexpr Seconds kAftermath{5};

}  // namespace

void RecentFailure::set(std::optional<Failure> failure) {
  const std::lock_guard lock(mutex_);
  failure_ = std::move(failure);
  expiry_ = Deadline(kAftermath);
}

std::optional<Failure> RecentFailure::get() const {
  const std::lock_guard lock(mutex_);
  return expiry_.passed() ? std::nullopt : failure_;
}

Health::Health(Identity identity, Seconds timeout, std::shared_ptr<store::CoordinatorClient> coordinator,
               RecentFailure& recent)
    : recent_(recent),
      identity_(std::move(identity)),
      timeout_(timeout),
      coordinator_(std::move(coordinator)),
      letterbox_([this](int rank, std::string letter) {
        if (const auto store = this->coordinator()) {
          store->publish({Notice::Letter, identity_.id, to_global({rank}), {}, std::move(letter)});
        }
      }) {
  for (int rank = 0; rank < identity_.size(); ++rank) {
    local_ranks_[identity_.global_ranks[rank]] = rank;
  }
  coordinator_->subscribe(*this);
}

Health::~Health() { leave(); }

std::shared_ptr<store::CoordinatorClient> Health::coordinator() const {
  const std::lock_guard lock(mutex_);
  return coordinator_;
}

void Health::settle_locked(const Failure& failure) {
  if (failed()) return;
  if (failure.kind == Failure::Timeout) {
    timed_out_ = waits_locked();
    timed_out_expiry_ = Deadline(kAftermath);
  }
  // Either end of a message may be blamed for a mismatch, so its text matters even on that rank.
  const bool blames_others = std::ranges::count(failure.ranks, identity_.global_rank()) == 0;
  if (!failure.ranks.empty() && (blames_others || failure.kind == Failure::Mismatch))
    recent_.set(failure);
  failure_ = failure;
  failed_.store(true);
  if (wake_) wake_();
}

const Failure& Health::settle(const Failure& failure, std::optional<Notice::Kind> tell) {
  // The notice is queued under the lock, so it precedes the goodbye of whoever wakes and closes.
  std::unique_lock lock(mutex_);
  const auto store = failed() || !tell ? nullptr : coordinator_;
  if (store) {
    store->publish({*tell, identity_.id, {}, failure});
    told_peers_ = true;
    failed_for_all_ |= tell == Notice::Failed;
    // The process may die of this error, and then the peers must hear of the error first. An abort
    // blames this rank as its death would, so it need not wait.
    if (failure.kind != Failure::Aborted) {
      lock.unlock();
      store->synchronize();
      lock.lock();
    }
  }
  settle_locked(failure);
  return failure_;
}

const Failure& Health::abort(std::string_view what) {
  const int me = identity_.global_rank();
  return fail({Failure::Aborted,
               fmt::format("group \"{}\" was aborted: {} {}", identity_.id,
                           store::describe_rank(me, Process::self()), what),
               {me}});
}

void Health::close() {
  settle({Failure::Aborted, fmt::format("group \"{}\" was closed", identity_.id),
          to_global({identity_.rank})},
         std::nullopt);
}

void Health::retire() {
  recent_.set(std::nullopt);  // The program has dealt with it.
  if (failed()) return spread("called shrink()");
  const int me = identity_.global_rank();
  const std::lock_guard lock(mutex_);
  settle_locked({Failure::Aborted,
                 fmt::format("group \"{}\" was given up: {} called shrink()", identity_.id,
                             store::describe_rank(me, Process::self())),
                 {me}});
  parting_ = failure_;
}

void Health::spread(std::string_view deed) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(failed_for_all_, true) || !coordinator_) return;
  Failure failure = failure_;
  failure.message =
      fmt::format("{} {}: {}", store::describe_rank(identity_.global_rank(), Process::self()), deed,
                  failure.message);
  coordinator_->publish({Notice::Failed, identity_.id, {}, std::move(failure)});
  told_peers_ = true;
}

void Health::leave() {
  std::unique_lock lock(mutex_);
  const auto coordinator = std::move(coordinator_);
  if (!coordinator) return;
  if (!parting_ && !failed_for_all_ && (parting_ = recent_.get())) {
    if (parting_->kind != Failure::Timeout) parting_->kind = Failure::PeerLost;
    parting_->message = fmt::format("{} left group \"{}\" after an error in another group: {}",
                                    store::describe_rank(identity_.global_rank(), Process::self()),
                                    identity_.id, parting_->message);
  }
  if (!told_peers_) coordinator->publish({Notice::Left, identity_.id, {}, parting_});
  lock.unlock();
  coordinator->unsubscribe(*this);
}

void Health::set_waker(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
}

void Health::hear(const Notice& notice) {
  if (notice.kind == Notice::Letter) {
    const auto sender = local_ranks_.find(notice.ranks.front());
    if (notice.group != identity_.id || sender == local_ranks_.end()) return;
    return letterbox_.deliver(sender->second, notice.text);
  }
  const std::lock_guard lock(mutex_);
  if (notice.kind == Notice::Died) {
    // Without ranks it is the store that died, and that concerns every group.
    const std::vector<int>& dead = notice.failure->ranks;
    const auto member = dead.empty() ? local_ranks_.end() : local_ranks_.find(dead.front());
    const bool is_member = member != local_ranks_.end();
    if (notice.ranks.empty() || (is_member && !departures_.contains(member->second))) {
      failed_for_all_ = true;
      settle_locked(*notice.failure);
    }
    return;
  }
  if (notice.group != identity_.id) return;
  if (notice.kind == Notice::Failed) {
    failed_for_all_ = true;
    return settle_locked(*notice.failure);
  }
  if (notice.kind == Notice::Refused) return hear_refusal_locked(notice);
  for (const int rank : notice.ranks) {
    const auto member = local_ranks_.find(rank);
    if (member != local_ranks_.end()) departures_.emplace(member->second, notice.failure);
  }
  anyone_left_.store(true);
  if (wake_) wake_();
}

void Health::check_interrupt() {
  try {
    rankwise::check_interrupt();
  } catch (...) {
    abort("was interrupted");
    throw;
  }
}

Health::Departures Health::departures() const {
  const std::lock_guard lock(mutex_);
  return departures_;
}

std::vector<int> Health::to_global(const std::vector<int>& ranks) const {
  std::vector<int> global;
  global.reserve(ranks.size());
  for (const int rank : ranks) global.push_back(identity_.global_ranks[rank]);
  std::ranges::sort(global);
  return global;
}

std::string Health::name(const std::vector<int>& ranks) const {
  return name_global(to_global(ranks));
}

std::string Health::name_global(const std::vector<int>& ranks) const {
  constexpr std::size_t kMostInFull = 2;
  const auto store = coordinator();
  if (ranks.size() > kMostInFull || !store) return format_ranks(ranks);
  return fmt::format("{}", fmt::join(store->describe(ranks), ", "));
}

Failure Health::deserted(const Departures& departures, const std::vector<int>& ranks,
                         std::string_view call) const {
  // Those who left because of another rank are not to blame.
  std::vector<int> culprits;
  std::ranges::copy_if(ranks, std::back_inserter(culprits),
                       [&](int rank) { return !departures.at(rank); });
  if (culprits.empty()) return *departures.at(ranks.front());
  return {Failure::PeerLost,
          fmt::format("{} left group \"{}\", by exiting or closing it, but {} needs {}",
                      name(culprits), identity_.id, call, culprits.size() == 1 ? "it" : "them"),
          to_global(culprits)};
}

bool Health::gone(int rank) const {
  const std::lock_guard lock(mutex_);
  return failed_for_all_ || departures_.contains(rank);
}

void Health::connection_failed(int rank, Failure::Kind kind, std::string_view trouble,
                     std::string_view details) {
  fail({kind,
        fmt::format("{} {} {} in group \"{}\": {}", name({identity_.rank}), trouble, name({rank}),
                    identity_.id, details),
        to_global({identity_.rank, rank})});
}

std::map<int, std::string> Health::meet(std::string_view meeting, std::string note,
                                        const std::function<void()>& stalled) {
  backends::Stall stall;
  const auto check = [&] {
    check_wait();
    list_wait(stall, [this] {
      return Wait{"the set-up", store::RankRuns::of(identity_.global_ranks)};
    });
    if (stalled) stalled();
  };
  check();
  try {
    return coordinator()->meet({fmt::format("{}: {}", identity_.id, meeting), identity_.rank,
                               identity_.size(), std::move(note)},
                              Deadline(timeout()), check);
  } catch (const TimeoutError& error) {
    require_healthy();
    if (error.ranks().empty()) throw;
    Failure failure{Failure::Timeout,
                    fmt::format("{} did not take part in setting up group \"{}\" within {:g} s",
                                name(error.ranks()), identity_.id, timeout().count()),
                    to_global(error.ranks())};
    follow_chain(failure);
    failure.raise();
  }
}

}  // namespace rankwise::group
