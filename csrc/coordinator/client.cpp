#include "coordinator/client.h"

#include <fmt/core.h>

#include "net/address.h"
#include "coordinator/connect.h"

namespace rankwise::store {

Membership::Membership() : roster_{net::make_secret(), {{0, 1}}, false, Process::self()} {}

Membership::~Membership() {
  if (client_) client_->close();  // Until then, its thread may use the members.
}

std::shared_ptr<Membership> Membership::join(const net::Endpoint& store, const std::string& token,
                                             const Card& card, const Deadline& deadline,
                                             std::string& why) {
  auto self = std::make_shared<Membership>();
  self->store_ = store;
  self->rank_ = card.rank;
  net::Client::Options options = client_options(token);
  options.notice = [member = self.get()](std::string_view payload) {
    for (const Notice& notice : decode<std::vector<Notice>>(payload)) member->hear(notice);
  };
  options.ended = [member = self.get()](const net::Ending& ending) { member->store_ended(ending); };
  self->client_ =
      net::Client::connect(std::make_shared<net::Loop>(), store, std::move(options), deadline, why);
  if (!self->client_) return nullptr;

  Roster roster;
  try {
    roster = decode<Roster>(self->client_->call(encode(Topic::Join, card), deadline));
  } catch (const net::Client::Disconnected& gone) {
    why = gone.what();
    if (gone.ending.goodbye) return nullptr;
    if (gone.ending.dismissed) woke_too_late(card.rank, Process::self()).raise();
    throw PeerLostError(
        fmt::format("the store at {} was lost before the group had formed: {}. Its host is rank 0, "
                    "unless a launcher started the job.",
                    store.describe(), why),
        {0});
  }
  std::unique_lock lock(self->mutex_);
  self->roster_ = std::move(roster);
  self->joined_ = true;
  const auto ending = self->early_end_;
  lock.unlock();
  if (ending) self->store_ended(*ending);
  return self;
}

void Membership::store_ended(const net::Ending& ending) {
  std::unique_lock lock(mutex_);
  if (!joined_) early_end_ = ending;
  if (!joined_ || ending.goodbye) return;
  lock.unlock();

  hear({Notice::Died, "", {}, loss(ending)});
}

Failure Membership::loss(const net::Ending& ending) const {
  if (ending.dismissed) return woke_too_late(rank_, Process::self());
  if (!roster_.rank_0_hosts) {
    return {Failure::PeerLost,
            fmt::format("the job's store at {} ({}) was lost: {}", store_.describe(),
                        roster_.store_process.describe(), ending.reason)};
  }
  return {Failure::PeerLost,
          fmt::format("{} was lost: {}. It hosted the job's store.",
                      describe_rank(0, roster_.store_process), ending.reason),
          {0}};
}

std::string Membership::answer_locked(Question question, const std::string& group) const {
  std::string text;
  for (const Listener* listener : listeners_) text += listener->answer(question, group);
  return text;
}

void Membership::hear(const Notice& notice) {
  const std::lock_guard lock(mutex_);
  if (notice.kind == Notice::RollCall) {
    const auto question = decode<Question>(notice.text);
    return publish({Notice::Answer, "", notice.ranks, {}, answer_locked(question, notice.group)});
  }
  if (listeners_.empty() || notice.kind == Notice::Died) missed_.push_back(notice);
  for (Listener* listener : listeners_) listener->hear(notice);
}

std::string Membership::own_address() const {
  // On the store's host, the store's name often leads to loopback.
  const std::string local = client_ ? client_->local_address() : "127.0.0.1";
  return net::is_loopback(local) && !roster_.store_address.empty() ? roster_.store_address : local;
}

void Membership::subscribe(Listener& listener) {
  const std::lock_guard lock(mutex_);
  listeners_.push_back(&listener);
  for (const Notice& notice : missed_) listener.hear(notice);
}

void Membership::unsubscribe(Listener& listener) {
  const std::lock_guard lock(mutex_);
  std::erase(listeners_, &listener);
}

void Membership::publish(const Notice& notice) {
  if (client_) client_->notify(encode(notice));
}

std::map<int, std::string> Membership::meet(const Attendance& attendance, const Deadline& deadline,
                                            const std::function<void()>& check) {
  if (attendance.count == 1) {
    return decode_notes(attendance.note.empty() ? "" : encode(0, attendance.note));
  }
  try {
    return decode_notes(client_->call(encode(Topic::Meet, attendance), deadline, check));
  } catch (const net::Client::Disconnected& gone) {
    if (check) check();
    throw PeerLostError(fmt::format("a new group needs the job's store at {}, which is gone: {}",
                                    store_.describe(), gone.what()));
  }
}

Verdict Membership::muster(const Muster& muster, const std::function<void()>& check) {
  if (!client_) return {{}, {}, muster.trouble};
  try {
    // The server keeps the time, and the heartbeats watch the server.
    return decode<Verdict>(client_->call(encode(Topic::Muster, muster), Deadline::never(), check));
  } catch (const net::Client::Disconnected& gone) {
    Failure failure = loss(gone.ending);
    if (!gone.ending.dismissed) {
      failure.message += "\nshrink() needs that store.";
      if (roster_.rank_0_hosts) {
        failure.message += " To survive the loss of rank 0, start the job with `rankwise run`.";
      }
    }
    failure.raise();
  }
}

JobStatus Membership::histories() {
  const auto ask = [this](const auto&... request) {
    return client_->call(encode(request...), Deadline(5 * kRollCallTime));
  };
  try {
    if (client_) {
      const auto answers = decode_notes(ask(Topic::RollCall, Question::History, ""));
      return combine(decode<std::vector<Census>>(ask(Topic::Census)).at(0), answers);
    }
  } catch (const net::Client::Disconnected&) {  // NOLINT(bugprone-empty-catch): as without one.
  }
  const std::lock_guard lock(mutex_);
  JobStatus alone =
      combine({0, {{{}, Process::self()}}}, {{0, answer_locked(Question::History, "")}});
  alone.front().rank = rank_;
  return alone;
}

std::string Membership::ask_briefly(std::string request, Seconds limit) {
  const Reentry uninterrupted;  // This is part of reporting an error, and may hold locks.
  // With the deadline itself, the client would go on to wait for the store to confirm it.
  return client_->call(std::move(request), Deadline::never(), [deadline = Deadline(limit)] {
    if (deadline.passed()) throw TimeoutError("the store did not answer");
  });
}

std::string Membership::ask_ranks(Question question, const std::string& group) {
  const Seconds limit = question == Question::Waits ? kWaitsRollCallTime : kRollCallTime;
  return ask_briefly(encode(Topic::RollCall, question, group), 2 * limit);
}

std::map<int, std::string> Membership::call_roll(Question question, const std::string& group) {
  try {
    if (client_) return decode_notes(ask_ranks(question, group));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as without a store.
  }
  return {};
}

bool Membership::await_delivery() {
  try {
    // The first may join a roll call that began before the notices were passed on.
    for (int roll = 0; client_ && roll < 2; ++roll) ask_ranks(Question::Waits, {});
  } catch (const TimeoutError&) {
    return false;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): all ranks see the store go.
  }
  return true;
}

void Membership::synchronize() {
  try {
    if (client_) ask_briefly(encode(Topic::Identify, std::vector<int>{}), Seconds{0.5});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody else to tell.
  }
}

std::vector<std::string> Membership::describe(const std::vector<int>& ranks) {
  std::vector<Process> processes(ranks.size(), Process::self());
  try {
    if (client_) {
      processes =
          decode<std::vector<Process>>(ask_briefly(encode(Topic::Identify, ranks), Seconds{1}));
    }
  } catch (const std::exception&) {
    processes.clear();
  }
  std::vector<std::string> names;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    names.push_back(i < processes.size() ? describe_rank(ranks[i], processes[i])
                                         : fmt::format("rank {}", ranks[i]));
  }
  return names;
}

}  // namespace rankwise::store
