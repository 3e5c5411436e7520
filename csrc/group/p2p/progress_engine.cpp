#include "group/p2p/progress_engine.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <set>

#include "group/error_messages.h"

namespace rankwise::group {
namespace {

/// How often attempt() polls for a message. When ranks outnumber cores the sender may need this
/// core, so it polls only a few times, and yields before the last ones.
constexpr int kPolls = 160;
constexpr int kOversubscribedPolls = 12;
constexpr int kYields = 4;
/// Reading the clock takes longer than a poll, and delays the next one.
constexpr int kPollsPerTick = 8;

/// A send that has waited this long for credit asks for it. A quick receiver gives it unasked.
constexpr Seconds kAskAfter{0.02};
/// How long a rank waits for one that it holds back, in case another thread begins to receive.
constexpr Seconds kStuckAfter{5};

constexpr const char* kFlushTopic = "flush";

}  // namespace

ProgressEngine::ProgressEngine(const std::shared_ptr<Backend>& backend, GroupContext& context)
    : backend_(backend),
      context_(context),
      wait_mode_(backend->wait_mode()),
      matcher_(std::in_place, context.identity().rank, context.identity().size(), backend->p2p()) {
  for (int peer = 0; peer < context.identity().size(); ++peer) {
    const bool is_self = peer == context.identity().rank;
    eager_bytes_.push_back(is_self ? kMaxEagerBytes : backend->p2p().eager_bytes(peer));
  }
  context_.oob.listen(kFlushTopic,
                      [this](int sender, const std::string&) { on_flush_request(sender); });
}

ProgressEngine::~ProgressEngine() { stop(); }

template <class Change>
bool ProgressEngine::update(Change change) {
  std::vector<TransferPtr> succeeded;
  std::vector<TransferPtr> failed;
  std::unique_lock lock(mutex_);
  if (!matcher_) return false;
  bool changed = false;
  try {
    changed = !context_.errors.failed() && change(*matcher_);
    if (!thread_awake_ &&
        (matcher_->has_backlog() || (unattended_ && in_flight_ > matcher_->finished()))) {
      thread_awake_ = true;
      wake_thread();
    }
  } catch (const Matcher::Mismatch& mismatch) {
    context_.errors.fail(report_mismatch(context_.client, mismatch));
  } catch (const Matcher::NoRoom& refused) {
    context_.errors.fail(report_wrong_part(context_.client, to_string(refused.kind), refused.sender,
                                           refused.bytes, refused.why));
  } catch (...) {
    context_.errors.abort("could not receive a message: " + Failure::current().message);
  }
  if (!changed && !context_.errors.failed()) return false;
  matcher_->take_finished(succeeded);
  in_flight_ -= succeeded.size();
  if (context_.errors.failed()) {
    failed = matcher_->in_flight();
    matcher_.reset();
    in_flight_ = 0;
  }
  for (const TransferPtr& transfer : succeeded)
    context_.recorder.end_message(transfer->entry, CallRecord::Done);
  for (const TransferPtr& transfer : failed)
    context_.recorder.end_message(transfer->entry, CallRecord::Failed);
  unattended_ &= in_flight_ > 0;
  lock.unlock();

  for (const TransferPtr& transfer : succeeded) {
    const bool sends = transfer->sends();
    std::optional<Failure> failure;
    try {
      if (!sends && transfer->op.staging != nullptr) transfer->op.staging->after();
    } catch (...) {
      failure = context_.errors.abort("could not store a message: " + Failure::current().message);
    }
    transfer->finish(std::move(failure), sends ? -1 : transfer->peer);
  }
  for (const TransferPtr& transfer : failed) transfer->finish(context_.errors.failure());
  wake();  // Another thread may be waiting for one of them.
  return true;
}

void ProgressEngine::wake() {
  if (const auto backend = backend_.lock()) backend->p2p().event_count().notify();
}

std::optional<Message> ProgressEngine::look(const Op& probe) {
  std::optional<Message> found;
  update([&](Matcher& matcher) {
    found = matcher.look(probe);
    return true;
  });
  context_.errors.require_healthy();
  return found;
}

bool ProgressEngine::advance() {
  return update([](Matcher& matcher) { return matcher.advance(); });
}

bool ProgressEngine::attempt(const Op& op) {
  using enum Matcher::Attempt;
  if (!Matcher::is_simple(op, context_.identity().rank, eager_bytes(op)) ||
      context_.errors.anyone_left())
    return false;
  // The clock is read only while a message is on its way: after a send, and before a receive.
  const bool sends = is_send(op);
  const std::uint64_t start = sends ? 0 : ticks();
  std::uint64_t now = start;
  // It is made this early because reading it right after its fields are stored would stall the
  // processor.
  const Envelope envelope = envelope_of(op, eager_bytes(op));
  const bool oversubscribed = wait_mode_ == WaitMode::Yield;
  for (int polls = oversubscribed ? kOversubscribedPolls : kPolls; polls > 0; --polls) {
    if (oversubscribed && polls <= kYields) sched_yield();
    Matcher::Attempt outcome = NeedsTransfer;
    update([&](Matcher& matcher) {
      outcome = matcher.attempt(op, envelope);
      if (outcome != Done) return false;
      note_caller();
      if (sends) now = ticks();
      diagnostics::FlightRecorder& recorder = context_.recorder;
      recorder.end_message(recorder.begin_message(sends, envelope, op.peer, sends ? now : start),
                           CallRecord::Done, now);
      return false;  // No Transfer has changed.
    });
    if (outcome != NotYet) return outcome == Done;
    if (oversubscribed || polls % kPollsPerTick == 1) now = ticks();
  }
  return false;
}

void ProgressEngine::post(std::span<const TransferPtr> transfers, bool background) {
  context_.errors.require_healthy();
  for (const TransferPtr& transfer : transfers) {
    if (!transfer->sends()) continue;
    if (context_.errors.anyone_left()) {
      const ErrorState::Departures left = context_.errors.departures();
      if (left.contains(transfer->peer)) {
        context_.errors
            .fail_locally(
                context_.errors.peer_left_error(left, {transfer->peer}, describe(*transfer)))
            .raise();
      }
    }
    transfer->envelope = envelope_of(transfer->op, eager_bytes(transfer->op));
    if (transfer->op.staging != nullptr) transfer->op.staging->before();
  }

  std::size_t posted = 0;
  update([&](Matcher& matcher) {
    note_caller();
    while (posted < transfers.size()) {
      ++in_flight_;
      Transfer& next = *transfers[posted];
      next.blocking = !background;
      next.entry =
          context_.recorder.begin_message(next.sends(), next.envelope, next.op.peer, ticks());
      matcher.post(transfers[posted++]);
    }
    matcher.advance();
    unattended_ |= background;
    return true;
  });
  for (const TransferPtr& transfer : transfers.subspan(posted))
    transfer->finish(context_.errors.failure());
}

void ProgressEngine::note_caller() {
  const std::thread::id caller = std::this_thread::get_id();
  if (caller == caller_) return;
  has_one_caller_ &= caller_ == std::thread::id();
  caller_ = caller;
}

void ProgressEngine::refuse(const Op& op, std::string_view reason) {
  const bool takes_any = !is_send(op) && op.peer == kAnySource;
  if (!takes_any && (op.peer < 0 || op.peer >= context_.identity().size())) return;
  update([&](Matcher& matcher) {
    matcher.refuse(op, reason);
    matcher.advance();
    return true;
  });
}

void ProgressEngine::cancel(const TransferPtr& receive) {
  bool withdrawn = false;
  update([&](Matcher& matcher) {
    withdrawn = matcher.withdraw(*receive);
    if (!withdrawn) return false;
    --in_flight_;
    context_.recorder.end_message(receive->entry, CallRecord::Failed);
    return true;
  });
  if (withdrawn) return receive->finish(Failure{Failure::Aborted, "the receive was cancelled"});
  wait(*receive, Deadline::never());
  if (receive->failure() || receive->probes()) return;
  update([&](Matcher& matcher) {
    matcher.put_back(*receive);
    return true;
  });
}

void ProgressEngine::stalled(Transfer& transfer, Stall& stall, std::uint64_t& progress,
                             bool is_endless) {
  const int me = context_.identity().rank;
  const Seconds waited = stall.since ? Seconds(Clock::now() - *stall.since) : Seconds{};
  std::vector<int> needed;
  bool is_held = false;
  std::vector<int> stuck;
  update([&](Matcher& matcher) {
    needed = needed_by(transfer);
    context_.recorder.await_message(transfer.entry);
    std::uint64_t moved = transfer.moved;
    if (transfer.sends() && transfer.peer != me) {
      SendQueue& sends = matcher.sends_to(transfer.peer);
      is_held = sends.holds(transfer);
      if (is_held && waited >= kAskAfter) sends.ask_for_credit(has_one_caller_);
      moved += sends.progress();
    }
    if (std::exchange(progress, moved) != moved) {
      stall = {};
    } else if (is_endless && has_one_caller_ && waited >= kStuckAfter) {
      const std::vector<int> peers = needed.empty() ? std::vector{me} : needed;
      if (std::ranges::all_of(peers, [&](int rank) { return matcher.holds_back(rank); }))
        stuck = peers;
    }
    return is_held && matcher.advance();
  });
  if (transfer.done() || context_.errors.failed()) return;
  if (!stuck.empty())
    context_.errors.fail(report_overrun(context_.client, transfer, stuck)).raise();

  context_.stalls.register_wait(stall, [&] {
    return diagnostics::Wait{describe(transfer),
                             RankRuns::of(context_.identity().to_global(needed))};
  });
  context_.stalls.check_timeout(stall, transfer.op.timeout, [&] {
    const std::string whom = needed.empty() ? "itself" : context_.client.name(needed);
    return Failure{Failure::Timeout,
                   fmt::format("{} for {}{}", describe(transfer), whom,
                               is_held ? ". " + explain_window() : ""),
                   context_.identity().to_global(needed)};
  });
}

void ProgressEngine::wait(Transfer& transfer, const Deadline& deadline,
                          const std::function<bool()>& another_is_done) {
  const auto is_over = [&] { return transfer.done() || (another_is_done && another_is_done()); };
  const auto backend = backend_.lock();
  Stall stall;
  std::uint64_t progress = 0;
  const auto before_sleep = [&] {
    fail_orphaned();
    backend->p2p().prepare_to_sleep();
    context_.errors.check_interrupt();
    stalled(transfer, stall, progress, deadline.timeout() == Seconds::max() && !another_is_done);
  };
  try {
    const auto ready = [&] { return is_over() || advance() || deadline.passed(); };
    while (backend && !is_over() && !context_.errors.failed()) {
      backend->p2p().event_count().wait(wait_mode_, ready, before_sleep, deadline);
      if (deadline.passed()) break;
    }
  } catch (...) {
    advance();
    transfer.wait(Deadline::never(), [] {});
    throw;
  }
  if (transfer.done() || !context_.errors.failed()) return;
  advance();
  transfer.wait(Deadline::never(), [] {});  // Another thread may be finishing it.
}

std::vector<int> ProgressEngine::needed_by(const Transfer& transfer) const {
  std::vector<int> ranks;
  const Identity& group = context_.identity();
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank != group.rank && (transfer.peer == rank || transfer.peer == kAnySource)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

/// Ends the transfers whose peers have left. The group fails only when one is waited for, so that
/// a receive that was posted just in case does no harm.
void ProgressEngine::fail_orphaned() {
  if (!context_.errors.anyone_left()) return;
  const ErrorState::Departures left = context_.errors.departures();
  std::vector<TransferPtr> orphaned;
  update([&](Matcher& matcher) {
    // What a rank sent before it left still counts.
    if (matcher.advance()) return true;
    std::vector<int> ranks;
    for (const auto& [rank, cause] : left) ranks.push_back(rank);
    orphaned = matcher.abandon(ranks);
    in_flight_ -= orphaned.size();
    for (const TransferPtr& transfer : orphaned)
      context_.recorder.end_message(transfer->entry, CallRecord::Failed);
    return !orphaned.empty();
  });
  for (const TransferPtr& transfer : orphaned) {
    transfer->finish(
        context_.errors.peer_left_error(left, needed_by(*transfer), describe(*transfer)));
  }
  if (const auto backend = backend_.lock(); backend && !orphaned.empty()) backend->wake();
}

std::vector<int> ProgressEngine::awaited_receivers() {
  std::set<int> receivers;
  const std::lock_guard lock(mutex_);
  if (!matcher_ || in_flight_ == 0) return {};
  for (const TransferPtr& transfer : matcher_->in_flight()) {
    if (transfer->sends() && !transfer->blocking && !transfer->envelope.gpu)
      receivers.insert(transfer->peer);
  }
  receivers.erase(context_.identity().rank);
  return {receivers.begin(), receivers.end()};
}

void ProgressEngine::flush() {
  const auto behind = [this] {
    std::vector<int> ranks;
    const std::lock_guard lock(mutex_);
    if (!matcher_ || !matcher_->has_backlog()) return ranks;
    for (int rank = 0; rank < context_.identity().size(); ++rank) {
      if (matcher_->sends_to(rank).owes_packets()) ranks.push_back(rank);
    }
    return ranks;
  };
  advance();
  for (const int rank : behind()) context_.oob.write(rank, kFlushTopic, {});
  // The background thread moves the backlog, and drops that of ranks that have left.
  poll_until(Deadline(context_.stalls.timeout()),
             [&] { return context_.errors.failed() || behind().empty(); });
}

void ProgressEngine::wake_thread() {
  const std::lock_guard lock(thread_mutex_);
  if (stopping_) return;
  if (!thread_.joinable()) thread_ = start_thread("rankwise-p2p", [this] { run_in_background(); });
  wanted_ = true;
  wanted_changed_.notify_one();
}

void ProgressEngine::on_flush_request(int sender) {
  try {
    std::unique_lock lock(thread_mutex_);
    leaving_.push_back(sender);
    lock.unlock();
    wake_thread();
  } catch (const std::exception&) {
    context_.errors.abort("could not receive a message: " + Failure::current().message);
  }
}

void ProgressEngine::run_in_background() {
  const auto backend = backend_.lock();
  const auto idle = [this] {
    const std::lock_guard lock(mutex_);
    thread_awake_ = matcher_ && (unattended_ || matcher_->has_backlog());
    return !thread_awake_;
  };
  const auto before_sleep = [&] {
    fail_orphaned();
    backend->p2p().prepare_to_sleep();
  };
  for (;;) {
    const bool rests = idle();
    std::unique_lock lock(thread_mutex_);
    if (rests) wanted_changed_.wait(lock, [this] { return wanted_ || stopping_; });
    if (stopping_) return;
    wanted_ = false;
    const std::vector<int> leaving = std::exchange(leaving_, {});
    lock.unlock();
    for (const int rank : leaving) {
      update([&](Matcher& matcher) {
        matcher.take_all_from(rank);
        return false;
      });
    }
    // The caller is computing, and may need this core.
    backend->p2p().event_count().wait(
        std::max(wait_mode_, WaitMode::Yield), [&] { return advance() || wanted_ || idle(); },
        before_sleep);
  }
}

void ProgressEngine::stop() {
  context_.oob.listen(kFlushTopic, nullptr);
  advance();
  std::unique_lock lock(thread_mutex_);
  stopping_ = true;
  std::thread thread = std::move(thread_);
  lock.unlock();
  wanted_changed_.notify_one();
  if (thread.joinable()) thread.join();
}

}  // namespace rankwise::group
