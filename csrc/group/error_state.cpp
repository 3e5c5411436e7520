#include "group/error_state.h"

#include <fmt/format.h>

namespace rankwise::group {

void RecentFailure::set(std::optional<Failure> failure) {
  const std::lock_guard lock(mutex_);
  failure_ = std::move(failure);
  expiry_ = Deadline(kLifetime);
}

std::optional<Failure> RecentFailure::get() const {
  const std::lock_guard lock(mutex_);
  return expiry_.passed() ? std::nullopt : failure_;
}

void ErrorState::set_error_locked(const Failure& failure) {
  if (failed()) return;
  if (failure.kind == Failure::Timeout) on_timeout_();
  // Either end of a message may be blamed for a mismatch, so its text matters even on that rank.
  const bool blames_others =
      std::ranges::count(failure.ranks, client_.identity().global_rank()) == 0;
  if (!failure.ranks.empty() && (blames_others || failure.kind == Failure::Mismatch)) {
    recent_.set(failure);
  }
  failure_ = failure;
  failed_.store(true);
  if (wake_) wake_();
}

const Failure& ErrorState::set_error(const Failure& failure, Event::Kind tell) {
  // The event is queued under the lock, so it precedes the goodbye of whoever wakes and closes.
  std::unique_lock lock(mutex_);
  const auto coordinator = failed() ? nullptr : client_.coordinator();
  if (coordinator) {
    client_.publish(tell, failure);
    told_peers_ = true;
    failed_for_all_ |= tell == Event::Failed;
    // The process may die of this error, and then the peers must learn of the error first. An abort
    // blames this rank just as its death would, so it need not wait.
    if (failure.kind != Failure::Aborted) {
      lock.unlock();
      coordinator->synchronize();
      lock.lock();
    }
  }
  set_error_locked(failure);
  return failure_;
}

Failure ErrorState::aborted(std::string_view what) const {
  const Identity& group = client_.identity();
  return {
      Failure::Aborted, fmt::format("group \"{}\" was {}", group.id, what), {group.global_rank()}};
}

const Failure& ErrorState::abort(std::string_view what) {
  return fail(aborted(fmt::format("aborted: {} {}", client_.own_name(), what)));
}

void ErrorState::close() {
  const std::lock_guard lock(mutex_);
  set_error_locked(aborted("closed"));
}

void ErrorState::replace() {
  recent_.set(std::nullopt);  // By calling shrink(), the program has dealt with its errors.
  reported_ = true;
  if (failed()) return escalate("called shrink()");
  const std::lock_guard lock(mutex_);
  set_error_locked(aborted(fmt::format("given up: {} called shrink()", client_.own_name())));
  cause_of_leaving_ = failure_;
}

void ErrorState::escalate(std::string_view action) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(failed_for_all_, true)) return;
  Failure failure = failure_;
  failure.message = fmt::format("{} {}: {}", client_.own_name(), action, failure.message);
  client_.publish(Event::Failed, std::move(failure));
  told_peers_ = true;
}

void ErrorState::leave() {
  const std::lock_guard lock(mutex_);
  std::optional<Failure> cause = cause_of_leaving_;
  if (!cause && !failed_for_all_ && (cause = recent_.get())) {
    if (cause->kind != Failure::Timeout) cause->kind = Failure::PeerLost;
    cause->message = fmt::format("{} left group \"{}\" after an error in another group: {}",
                                 client_.own_name(), client_.identity().id, cause->message);
  }
  if (!told_peers_) client_.publish(Event::Left, cause);
  client_.disconnect();
}

void ErrorState::report_if_failed() {
  if (failed()) report(failure_);
}

void ErrorState::report(const Failure& failure) {
  fail_locally(failure);
  mark_reported();
  failure.raise();
}

void ErrorState::set_waker(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
}

void ErrorState::wake() const {
  const std::lock_guard lock(mutex_);
  if (wake_) wake_();
}

void ErrorState::on_event(const Event& event) {
  const std::lock_guard lock(mutex_);
  if (event.kind == Event::Left) {
    for (const int global : event.ranks) {
      if (const auto rank = client_.rank_of(global)) departures_.emplace(*rank, event.failure);
    }
    anyone_left_.store(true);
    if (wake_) wake_();
    return;
  }
  if (event.kind == Event::RankLost) {
    const auto rank = client_.rank_of(event.ranks.front());
    if (!rank || departures_.contains(*rank)) return;
  }
  failed_for_all_ = true;
  if (event.failure) set_error_locked(*event.failure);
}

void ErrorState::check_interrupt() {
  try {
    rankwise::check_interrupt();
  } catch (...) {
    abort("was interrupted");
    throw;
  }
}

ErrorState::Departures ErrorState::departures() const {
  const std::lock_guard lock(mutex_);
  return departures_;
}

bool ErrorState::gone(int rank) const {
  const std::lock_guard lock(mutex_);
  return failed_for_all_ || departures_.contains(rank);
}

Failure ErrorState::peer_left_error(const Departures& departures, const std::vector<int>& ranks,
                                    std::string_view call) const {
  // A rank that left because of another rank is not to blame.
  std::vector<int> culprits;
  std::ranges::copy_if(ranks, std::back_inserter(culprits),
                       [&](int rank) { return !departures.at(rank); });
  if (culprits.empty()) return *departures.at(ranks.front());
  const Identity& group = client_.identity();
  return {Failure::PeerLost,
          fmt::format("{} left group \"{}\", by exiting or closing it, but {} needs {}",
                      client_.name(culprits), group.id, call, culprits.size() == 1 ? "it" : "them"),
          group.to_global(culprits)};
}

}  // namespace rankwise::group
