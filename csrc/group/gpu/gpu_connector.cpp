#include "group/gpu/gpu_connector.h"

#include <fmt/format.h>

#include <utility>

#include "base/log.h"
#include "base/text.h"

namespace rankwise::group {

GpuConnector::GpuConnector(Purpose purpose, JobContext& job, GroupContext& context,
                           std::function<void()> on_load)
    : purpose_(purpose), job_(job), context_(context), on_load_(std::move(on_load)) {
  context_.oob.listen(topic_,
                      [this](int from, const std::string& text) { on_message(from, text); });
}

GpuCommunicator& GpuConnector::load() {
  if (GpuCommunicator* const ready = loaded_) return *ready;
  if (job_.gpu_route != JobContext::Direct) throw Error("its group was made with device=\"cpu\"");
  auto backend = job_.make_gpu_backend();
  gpu::Device& device = gpu::device(job_.gpu_index());
  const std::lock_guard lock(loading_);
  if (communicator_) return *communicator_;
  context_.errors.require_healthy();  // Otherwise stop() may have missed the watchdog.
  communicator_ = std::make_shared<GpuCommunicator>(context_, device, std::move(backend));
  loaded_ = communicator_.get();
  on_load_();
  return *communicator_;
}

GpuCommunicator& GpuConnector::communicator() try { return load(); } catch (const Error& error) {
  context_.errors
      .fail({Failure::Rendezvous,
             fmt::format("{} cannot use NCCL: {}", context_.client.own_name(), error.what()),
             {context_.identity().global_rank()}})
      .raise();
}

void GpuConnector::descend_from(GpuAncestry ancestry) {
  const std::lock_guard lock(mutex_);
  ancestry_ = std::move(ancestry);
}

std::shared_ptr<GpuOrigin> GpuConnector::origin() {
  const std::lock_guard lock(mutex_);
  return origin_;
}

std::shared_ptr<GpuOrigin> GpuConnector::take_origin() {
  const std::lock_guard lock(mutex_);
  return std::move(origin_);
}

bool GpuConnector::connect(Seconds timeout, const Deadline& patience) {
  start(timeout);
  bool has_invited = false;
  const auto is_set_up = [this] { return state_ == Direct || state_ == ThroughHost; };
  spin_until(is_set_up, [&] {
    context_.errors.check_wait();
    if (state_ == GivenUp) throw Error("this rank declined the set-up of its GPU's messages");
    // Rank 0 passes it on, so that many early ranks do not each write to all.
    if (patience.passed() && !std::exchange(has_invited, true)) tell(0, Invitation);
  });
  return state_ == Direct;
}

void GpuConnector::start(Seconds timeout) {
  const std::lock_guard lock(mutex_);
  if (state_ != Idle || context_.errors.failed()) return;
  thread_ = start_thread("rankwise-setup", [this, timeout, is_closing = closing_] {
    const NoInterruptScope uninterrupted;
    State outcome = GivenUp;
    try {
      outcome = set_up(timeout, is_closing);
    } catch (const std::exception&) {
      context_.errors.fail(Failure::current());
      // Even after a failure of this rank alone, the others would wait for it inside NCCL.
      context_.errors.escalate("left the set-up of NCCL");
    }
    const std::lock_guard started(mutex_);
    state_ = outcome;
  });
  state_ = Running;
}

void GpuConnector::on_message(int sender, const std::string& text) {
  Reader in(text);
  const auto kind = in.get<Kind>();
  const auto content = in.get<std::string>();
  {
    const std::lock_guard lock(mutex_);
    if (kind == Invitation) invited_ = true;
    if (kind == Place) answers_[sender] = content;
    if (kind == Absent) answers_[sender] = std::nullopt;
    if (kind == UniqueId) unique_id_ = content;
  }
  try {
    start({});
  } catch (const Error& error) {
    log::write(log::Warning, error.what());  // The rank that has invited this one will time out.
  }
}

void GpuConnector::tell(int rank, Kind kind, const std::string& text) {
  const std::string message = encode(kind, text);
  if (rank == context_.identity().rank) return on_message(rank, message);
  context_.oob.write(rank, topic_, message);
}

void GpuConnector::tell_all(Kind kind, const std::string& text) {
  for (int rank = 0; rank < context_.identity().size(); ++rank) tell(rank, kind, text);
}

GpuConnector::State GpuConnector::set_up(Seconds timeout, bool is_closing) {
  std::unique_lock lock(mutex_);
  const GpuAncestry ancestry = std::exchange(ancestry_, {});
  lock.unlock();
  backends::GpuJoin how;
  std::optional<Places> places;
  if (purpose_ == Messages) {
    places = meet_for_messages(timeout, is_closing);
  } else if (!is_closing) {
    places = meet_for_collectives(ancestry, how, timeout);
  }
  if (!places) return GivenUp;
  if (share_a_gpu(*places)) {
    communicator().watchdog().note_joined();
    return ThroughHost;
  }
  try {
    join(*places, ancestry, std::move(how), timeout);
  } catch (const Error&) {
    communicator().watchdog().fail_for_gpu();
    throw;
  }
  return Direct;
}

bool GpuConnector::can_descend(const GpuAncestry& ancestry) {
  if (ancestry.way == backends::GpuJoin::Grow) {
    if (!communicator().backend().can_grow()) return false;
    if (ancestry.old_ranks.empty()) return true;  // A newcomer needs no origin.
  }
  return ancestry.origin && ancestry.origin->communicator()->is_usable();
}

GpuConnector::Places GpuConnector::meet_for_collectives(const GpuAncestry& ancestry,
                                                        backends::GpuJoin& how, Seconds timeout) {
  bool may_pass_on = context_.identity().rank == 0;
  const auto pass_on_invitation = [&] {
    if (invited_ && std::exchange(may_pass_on, false)) tell_all(Invitation);
  };
  const GpuCommunicator& own = communicator();
  const std::string offer = encode(own.backend().place(own.device().uuid()), can_descend(ancestry),
                                   ancestry.keeps_origin);
  how.way = ancestry.way;
  how.keeps_idle = true;
  Places places;
  for (const auto& [rank, theirs] :
       context_.stalls.barrier("gpu", offer, timeout, pass_on_invitation)) {
    Reader in(theirs);
    places[rank] = in.get<std::string>();
    if (!in.get<bool>()) how.way = backends::GpuJoin::Afresh;
    how.keeps_idle &= in.get<bool>();
  }
  return places;
}

std::optional<GpuConnector::Places> GpuConnector::meet_for_messages(Seconds timeout,
                                                                    bool is_closing) {
  std::optional<std::string> place;
  try {
    if (!is_closing) place = load().backend().place(load().device().uuid());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU call of its own would raise it.
  }
  tell_all(place ? Place : Absent, place.value_or(""));
  if (!place) return std::nullopt;

  // A rank's answer reaches every rank before its departure does, so all find the same members.
  Places places;
  await_peers(timeout, [&] {
    const ErrorState::Departures left = context_.errors.departures();
    const std::lock_guard lock(mutex_);
    std::vector<int> missing;
    for (int rank = 0; rank < context_.identity().size(); ++rank) {
      const auto answer = answers_.find(rank);
      if (answer == answers_.end() && !left.contains(rank)) missing.push_back(rank);
      if (answer != answers_.end() && answer->second) places[rank] = *answer->second;
    }
    return missing;
  });
  return places;
}

void GpuConnector::await_peers(Seconds timeout, const std::function<std::vector<int>()>& missing) {
  Stall stall;
  std::vector<int> ranks;
  const auto delay = [&] {
    return Failure{Failure::Timeout,
                   fmt::format("the set-up of NCCL for {}", context_.client.name(ranks)),
                   context_.identity().to_global(ranks)};
  };
  spin_until([&] { return (ranks = missing()).empty(); },
             [&] {
               context_.errors.check_wait();
               context_.stalls.check_timeout(stall, timeout, delay);
             });
}

bool GpuConnector::share_a_gpu(const Places& places) const {
  static std::atomic<bool> has_warned{false};
  const Identity& group = context_.identity();
  std::map<std::string, int> first_at;
  for (const auto& [rank, place] : places) {
    const auto [first, is_new] = first_at.emplace(place, rank);
    if (is_new) continue;
    if (rank == group.rank && !has_warned.exchange(true)) {
      log::write(
          log::Warning,
          fmt::format("{} share a GPU, which NCCL does not allow, so group \"{}\" copies GPU "
                      "arrays through host memory. For full speed, start one rank for each GPU.",
                      format_ranks(group.to_global({first->second, rank})), group.id));
    }
    return true;
  }
  return false;
}

void GpuConnector::join(const Places& places, const GpuAncestry& ancestry, backends::GpuJoin how,
                        Seconds timeout) {
  using enum backends::GpuJoin::Way;
  const Identity& group = context_.identity();
  std::vector<int> members;
  for (const auto& [rank, place] : places) members.push_back(rank);
  if (how.way != Afresh && ancestry.origin) how.source = ancestry.origin->communicator();
  for (int rank = 0; how.way == Shrink && rank < std::ssize(ancestry.old_ranks); ++rank) {
    if (!context_.client.rank_of(ancestry.old_ranks[rank])) how.excluded.push_back(rank);
  }
  if (how.way == Afresh || how.way == Grow) {
    if (members.front() == group.rank) {
      tell_all(UniqueId, how.way == Grow ? ancestry.origin->make_grow_id(context_)
                                         : communicator().backend().make_unique_id());
    }
    await_peers(timeout, [&] {
      const std::lock_guard lock(mutex_);
      how.unique_id = unique_id_.value_or("");
      return unique_id_ ? std::vector<int>{} : std::vector{members.front()};
    });
  }
  auto kept = communicator().join(members, how, purpose_ == Messages, timeout);
  // In these two ways the source itself has become a part of the new group's communicators.
  if (how.way == Split || (how.way == Shrink && how.excluded.empty())) ancestry.origin->disown();
  const std::lock_guard lock(mutex_);
  origin_ = std::move(kept);
}

void GpuConnector::finish() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  lock.unlock();
  spin_until([this] { return state_ != Running || context_.errors.failed(); },
             [this] { context_.errors.check_interrupt(); });
}

void GpuConnector::stop() {
  context_.oob.listen(topic_, nullptr);
  std::unique_lock lock(mutex_);
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
  lock = std::unique_lock(loading_);
  const auto communicator = communicator_;
  lock.unlock();
  if (communicator) communicator->watchdog().await_end();
}

}  // namespace rankwise::group
