#include "store/membership.h"

#include <fmt/core.h>

#include "net/address.h"
#include "store/dial.h"

namespace rankwise::store {
namespace {

std::map<int, std::string> decode_notes(std::string_view reply) {
  std::map<int, std::string> notes;
  for (Reader in(reply); !in.rest().empty();) {
    const int index = in.get<int>();
    notes[index] = in.get<std::string>();
  }
  return notes;
}

}  // namespace

Membership::Membership() : roster_{net::make_secret(), {{0, 1}}, false, Process::self()} {}

Membership::~Membership() {
  if (client_) client_->close();  // Until then, its thread may use the members.
}

std::shared_ptr<Membership> Membership::join(const net::Endpoint& store, const std::string& token,
                                             const Card& card, const Deadline& deadline,
                                             std::string& why) {
  auto self = std::make_shared<Membership>();
  self->store_ = store;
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

  Failure failure{Failure::PeerLost,
                  fmt::format("the job's store at {} ({}) was lost: {}", store_.describe(),
                              roster_.store_process.describe(), ending.reason)};
  if (roster_.rank_0_hosts) {
    failure.message = fmt::format("{} was lost: {}. It hosted the job's store.",
                                  describe_rank(0, roster_.store_process), ending.reason);
    failure.ranks = {0};
  }
  hear({Notice::Died, "", {}, failure});
}

void Membership::hear(const Notice& notice) {
  const std::lock_guard lock(mutex_);
  if (notice.kind == Notice::RollCall) {
    Notice answer{Notice::Answer, notice.group, {}};
    for (const Listener* listener : listeners_) answer.text += listener->answer(notice.group);
    return publish(answer);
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

std::map<int, std::string> Membership::call_roll(const std::string& group) {
  if (!client_) return {};
  try {
    const Reentry uninterrupted;  // This is part of reporting an error.
    return decode_notes(client_->call(encode(Topic::RollCall, group), Deadline(2 * kRollCallTime)));
  } catch (const std::exception&) {
    return {};
  }
}

std::vector<std::string> Membership::describe(const std::vector<int>& ranks) {
  std::vector<Process> processes(ranks.size(), Process::self());
  try {
    if (client_) {
      const Reentry uninterrupted;  // This is part of reporting an error, and may hold locks.
      processes = decode<std::vector<Process>>(
          client_->call(encode(Topic::Identify, ranks), Deadline(Seconds{1})));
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
