#include "group/messenger.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>

#include "group/reports.h"

namespace rankwise::group {
namespace {

/// How often attempt() looks for a message. When ranks outnumber cores the sender may need this
/// one, so it looks only a little, and yields before the last few.
constexpr int kLooks = 100;
constexpr int kCrowdedLooks = 12;
constexpr int kYields = 4;

bool all_left(const std::vector<int>& ranks, const Health::Departures& departures) {
  return !ranks.empty() &&
         std::ranges::all_of(ranks, [&](int rank) { return departures.contains(rank); });
}

}  // namespace

Messenger::Messenger(const std::shared_ptr<backends::Backend>& backend, Health& health,
                     Journal& journal)
    : backend_(backend),
      health_(health),
      journal_(journal),
      crowded_(backend->crowded()),
      matcher_(std::in_place, health.identity().rank, health.identity().size(), backend->mail()) {}

Messenger::~Messenger() { stop(); }

template <class Change>
bool Messenger::update(Change change) {
  std::vector<TransferPtr> succeeded;
  std::vector<TransferPtr> failed;
  std::unique_lock lock(mutex_);
  if (!matcher_) return false;
  bool changed = false;
  try {
    changed = !health_.failed() && change(*matcher_);
  } catch (const Matcher::Mismatch& mismatch) {
    health_.fail(report(mismatch));
  } catch (...) {
    health_.abort("could not receive a message: " + Failure::current().message);
  }
  if (!changed && !health_.failed()) return false;
  matcher_->take_finished(succeeded);
  in_flight_ -= succeeded.size();
  if (health_.failed()) {
    failed = matcher_->in_flight();
    matcher_.reset();
    in_flight_ = 0;
  }
  for (const TransferPtr& transfer : succeeded) journal_.end(*transfer, CallRecord::Done);
  for (const TransferPtr& transfer : failed) journal_.end(*transfer, CallRecord::Failed);
  unattended_ &= in_flight_ > 0;
  lock.unlock();

  for (const TransferPtr& transfer : succeeded) {
    const bool sends = transfer->sends();
    std::optional<Failure> failure;
    try {
      if (!sends && transfer->op.staging != nullptr) transfer->op.staging->after();
    } catch (...) {
      failure = health_.abort("could not store a message: " + Failure::current().message);
    }
    transfer->finish(std::move(failure), sends ? -1 : transfer->peer);
  }
  for (const TransferPtr& transfer : failed) transfer->finish(health_.failure());
  // Another thread may be waiting for one of them.
  if (const auto backend = backend_.lock()) backend->mail().bell().ring();
  return true;
}

bool Messenger::advance() {
  return update([](Matcher& matcher) { return matcher.advance(); });
}

bool Messenger::attempt(const Op& op) {
  using enum Matcher::Attempt;
  if (!Matcher::is_simple(op, health_.identity().rank) || health_.anyone_left()) return false;
  // The clock is read only while a message is on its way: after a send, and before a receive.
  const bool sends = is_send(op);
  const std::uint64_t start = sends ? 0 : ticks();
  std::uint64_t now = start;
  for (int looks = crowded_ ? kCrowdedLooks : kLooks; looks > 0; --looks, now = ticks()) {
    if (crowded_ && looks <= kYields) sched_yield();
    Matcher::Attempt outcome = NeedsTransfer;
    update([&](Matcher& matcher) {
      outcome = matcher.attempt(op);
      if (outcome != Done) return false;
      if (sends) now = ticks();
      journal_.note(op, sends ? now : start, now);
      return false;  // No Transfer has changed.
    });
    if (outcome != NotYet) return outcome == Done;
  }
  return false;
}

void Messenger::post(std::span<const TransferPtr> transfers, bool background) {
  health_.require_healthy();
  for (const TransferPtr& transfer : transfers) {
    if (!transfer->sends()) continue;
    if (health_.anyone_left()) {
      const Health::Departures left = health_.departures();
      if (left.contains(transfer->peer)) {
        health_.give_up(health_.deserted(left, {transfer->peer}, describe(*transfer))).raise();
      }
    }
    if (transfer->op.staging != nullptr) transfer->op.staging->before();
  }

  std::size_t posted = 0;
  update([&](Matcher& matcher) {
    if (background && !thread_.joinable()) {
      thread_ = start_thread("rankwise-mail", [this] { run_in_background(); });
    }
    while (posted < transfers.size()) {
      ++in_flight_;
      journal_.begin(*transfers[posted]);
      matcher.post(transfers[posted++]);
    }
    matcher.advance();
    unattended_ |= background;
    return true;
  });
  for (const TransferPtr& transfer : transfers.subspan(posted)) transfer->finish(health_.failure());
  if (background && !std::ranges::all_of(transfers, &Transfer::done)) posted_.notify_one();
}

void Messenger::wait(Transfer& transfer, const Deadline& deadline) {
  const auto backend = backend_.lock();
  backends::Stall stall;
  std::size_t moved = 0;
  const auto stalled = [&] {
    abandon_deserted();
    backend->mail().rest();
    health_.check_interrupt();
    std::unique_lock lock(mutex_);
    const std::vector<int> needed = needed_by(transfer);
    journal_.await(transfer);
    if (std::exchange(moved, transfer.moved) != transfer.moved) stall = {};
    lock.unlock();
    if (transfer.done()) return;
    health_.watch_clock(stall, [&] {
      const std::string whom = needed.empty() ? "itself" : health_.name(needed);
      return Failure{Failure::Timeout, fmt::format("{} for {}", describe(transfer), whom),
                     health_.to_global(needed)};
    });
  };
  try {
    const auto ready = [&] { return transfer.done() || advance() || deadline.passed(); };
    while (backend && !transfer.done() && !health_.failed()) {
      backend->mail().bell().wait(crowded_, ready, stalled, deadline);
      if (deadline.passed()) break;
    }
  } catch (...) {
    advance();
    transfer.wait(Deadline::never(), [] {});
    throw;
  }
  if (transfer.done() || !health_.failed()) return;
  advance();
  transfer.wait(Deadline::never(), [] {});  // Another thread may be finishing it.
}

std::vector<int> Messenger::needed_by(const Transfer& transfer) const {
  std::vector<int> ranks;
  const Identity& group = health_.identity();
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank != group.rank && (transfer.peer == rank || transfer.peer == kAnySource)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

/// Ends the transfers whose peers have left. The group fails only when one is waited for, so that
/// a receive that was posted just in case does no harm.
void Messenger::abandon_deserted() {
  if (!health_.anyone_left()) return;
  const Health::Departures left = health_.departures();
  std::vector<TransferPtr> deserted;
  update([&](Matcher& matcher) {
    // What a rank sent before it left still counts.
    if (matcher.advance()) return true;
    for (const TransferPtr& transfer : matcher.in_flight()) {
      if (!all_left(needed_by(*transfer), left)) continue;
      matcher.withdraw(transfer);
      --in_flight_;
      journal_.end(*transfer, CallRecord::Failed);
      deserted.push_back(transfer);
    }
    return !deserted.empty();
  });
  for (const TransferPtr& transfer : deserted) {
    transfer->finish(health_.deserted(left, needed_by(*transfer), describe(*transfer)));
  }
  if (const auto backend = backend_.lock(); backend && !deserted.empty()) backend->wake();
}

void Messenger::run_in_background() {
  const auto backend = backend_.lock();
  const auto idle = [this] {
    const std::lock_guard lock(mutex_);
    return !unattended_;
  };
  const auto stalled = [&] {
    abandon_deserted();
    backend->mail().rest();
  };
  for (;;) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return unattended_ || !matcher_; });
    if (!matcher_) return;
    lock.unlock();
    // It never spins: the caller is computing, and may need this core.
    backend->mail().bell().wait(
        true, [&] { return advance() || idle(); }, stalled);
  }
}

void Messenger::stop() {
  advance();
  std::unique_lock lock(mutex_);
  std::thread thread = std::move(thread_);
  lock.unlock();
  posted_.notify_one();
  if (thread.joinable()) thread.join();
}

Failure Messenger::report(const Matcher::Mismatch& mismatch) const {
  const int me = health_.identity().rank;
  const std::string sides =
      table({{health_.name({mismatch.sender}), describe(true, mismatch.sent, me)},
             {health_.name({me}), describe(false, mismatch.expected, mismatch.sender)}});
  return {Failure::Mismatch,
          fmt::format("a message on group \"{}\" differs from its receive{}\n"
                      "A receive must have the dtype and the count of the message.{}",
                      health_.identity().id, sides,
                      mismatch.sent.gpu || mismatch.expected.gpu
                          ? " On GPUs, both ends must be there, and messages arrive in the order "
                            "sent, whatever their tags."
                          : ""),
          health_.to_global({std::max(me, mismatch.sender)})};
}

}  // namespace rankwise::group
