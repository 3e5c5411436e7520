#include "coordinator/client.h"

#include <fmt/format.h>

#include "coordinator/connect.h"
#include "net/address.h"

namespace rankwise::coordinator {

CoordinatorClient::CoordinatorClient(int rank)
    : rank_(rank), job_info_{"", {0, {{rank, rank}}, {{0, 1}}}, false, Process::self()} {}

CoordinatorClient::~CoordinatorClient() {
  if (client_) client_->close();  // Until it is closed, its thread may use the members.
}

std::shared_ptr<CoordinatorClient> CoordinatorClient::join(
    std::shared_ptr<net::Loop> loop, const net::Endpoint& store, const net::Key& key,
    const JoinRequest& request, const Deadline& deadline, std::string& why) {
  auto self = std::make_shared<CoordinatorClient>(request.rank);
  self->store_ = store;
  net::Client::Options options = client_options(key);
  options.notification = [member = self.get()](std::string_view payload) {
    for (const Event& event : decode<std::vector<Event>>(payload)) member->on_event(event);
  };
  options.ended = [member = self.get()](const net::CloseInfo& close_info) {
    member->on_close(close_info);
  };
  self->client_ = net::Client::connect(std::move(loop), store, std::move(options), deadline, why);
  if (!self->client_) return nullptr;

  JobInfo job_info;
  try {
    job_info = decode<JobInfo>(self->client_->call(encode(Topic::Join, request), deadline));
  } catch (const net::Client::Disconnected& gone) {
    why = gone.what();
    if (gone.close_info.goodbye) return nullptr;
    if (gone.close_info.evicted) evicted_error(request.rank, Process::self()).raise();
    throw PeerLostError(
        fmt::format(
            "the store at {} was lost before the group had formed: {}. Its host is rank {}, "
            "unless a launcher started the job.",
            store.describe(), why, request.first_rank()),
        {request.first_rank()});
  }
  std::unique_lock lock(self->mutex_);
  self->secret_ = net::sign(key.secret, job_info.nonce);
  self->job_info_ = std::move(job_info);
  self->joined_ = true;
  const auto close_info = self->early_close_;
  lock.unlock();
  if (close_info) self->on_close(*close_info);
  return self;
}

void CoordinatorClient::on_close(const net::CloseInfo& close_info) {
  std::unique_lock lock(mutex_);
  if (!joined_) early_close_ = close_info;
  if (!joined_ || close_info.goodbye) return;
  lock.unlock();

  on_event({Event::CoordinatorLost, "", {}, loss(close_info)});
}

Failure CoordinatorClient::loss(const net::CloseInfo& close_info) const {
  if (close_info.evicted) return evicted_error(rank_, Process::self());
  if (!job_info_.rank_0_hosts) {
    return {Failure::PeerLost,
            fmt::format("the job's store at {} ({}) was lost: {}", store_.describe(),
                        job_info_.store_process.describe(), close_info.reason)};
  }
  const int host = job_info_.view.members.bounds.front();
  return {Failure::PeerLost,
          fmt::format("{} was lost: {}. It hosted the job's store.",
                      describe_rank(host, job_info_.store_process), close_info.reason),
          {host}};
}

std::string CoordinatorClient::answer_locked(Query query, const std::string& group) const {
  std::string text;
  for (const Listener* listener : listeners_) text += listener->answer(query, group);
  return text;
}

void CoordinatorClient::on_event(const Event& event) {
  const std::lock_guard lock(mutex_);
  if (event.kind == Event::Query) {
    Reader in(event.text);
    const auto id = in.get<std::uint32_t>();
    return notify(encode(Topic::Answer, id, answer_locked(in.get<Query>(), event.group)));
  }
  const bool is_loss = event.kind == Event::RankLost || event.kind == Event::CoordinatorLost;
  if (listeners_.empty() || is_loss) replayed_.push_back(event);
  for (Listener* listener : listeners_) listener->on_event(event);
}

std::string CoordinatorClient::own_address() const {
  // On the store's host, the store's name often leads to loopback.
  const std::string local = client_ ? client_->local_address() : "127.0.0.1";
  return net::is_loopback(local) && !job_info_.store_address.empty() ? job_info_.store_address
                                                                     : local;
}

void CoordinatorClient::subscribe(Listener& listener) {
  const std::lock_guard lock(mutex_);
  listeners_.push_back(&listener);
  for (const Event& event : replayed_) listener.on_event(event);
}

void CoordinatorClient::unsubscribe(Listener& listener) {
  const std::lock_guard lock(mutex_);
  std::erase(listeners_, &listener);
}

void CoordinatorClient::notify(std::string message) {
  if (client_) client_->notify(std::move(message));
}

Payloads CoordinatorClient::barrier(const BarrierRequest& request, const Deadline& deadline,
                                    const std::function<void()>& check) {
  if (request.count == 1) {
    return decode_payloads(request.payload.empty() ? "" : encode(0, request.payload));
  }
  try {
    return decode_payloads(client_->call(encode(Topic::Barrier, request), deadline, check));
  } catch (const net::Client::Disconnected& gone) {
    if (check) check();
    throw PeerLostError(fmt::format("a new group needs the job's store at {}, which is gone: {}",
                                    store_.describe(), gone.what()));
  }
}

MembershipResult CoordinatorClient::next_view(const MembershipRequest& request,
                                              const std::function<void()>& check) {
  if (!client_) return {{request.epoch + 1, request.members, {{0, 1}}}, {}, request.error};
  try {
    // The coordinator enforces the timeout, and the heartbeats detect its loss.
    return decode<MembershipResult>(
        client_->call(encode(Topic::Membership, request), Deadline::never(), check));
  } catch (const net::Client::Disconnected& gone) {
    Failure failure = loss(gone.close_info);
    if (!gone.close_info.evicted) {
      failure.message += "\nshrink() needs that store.";
      if (job_info_.rank_0_hosts) {
        failure.message += " To survive the loss of rank 0, start the job with `rankwise run`.";
      }
    }
    failure.raise();
  }
}

std::pair<JobSnapshot, Payloads> CoordinatorClient::histories() {
  const auto ask = [this](const auto&... request) {
    return client_->call(encode(request...), Deadline(5 * query_timeout(Query::History)));
  };
  try {
    if (client_) {
      Payloads answers = decode_payloads(ask(Topic::Query, Query::History, ""));
      return {decode<std::vector<JobSnapshot>>(ask(Topic::Snapshot)).at(0), std::move(answers)};
    }
  } catch (const net::Client::Disconnected&) {  // NOLINT(bugprone-empty-catch): as without one.
  }
  const std::lock_guard lock(mutex_);
  return {{0, {{{}, Process::self(), rank_}}}, {{rank_, answer_locked(Query::History, "")}}};
}

std::string CoordinatorClient::ask_briefly(std::string request, Seconds limit) {
  const NoInterruptScope uninterrupted;  // This is part of reporting an error, and may hold locks.
  // Given the deadline itself, the client would go on to wait for the server to confirm its
  // cancellation.
  return client_->call(std::move(request), Deadline::never(), [deadline = Deadline(limit)] {
    if (deadline.passed()) throw TimeoutError("the store did not answer");
  });
}

std::string CoordinatorClient::ask_ranks(Query query, const std::string& group) {
  return ask_briefly(encode(Topic::Query, query, group), 2 * query_timeout(query));
}

Payloads CoordinatorClient::query(Query query, const std::string& group) {
  try {
    if (client_) return decode_payloads(ask_ranks(query, group));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as without a store.
  }
  return {};
}

bool CoordinatorClient::await_delivery() {
  try {
    // The first query may share a round that began before the events were relayed.
    for (int round = 0; client_ && round < 2; ++round) ask_ranks(Query::Waits, {});
  } catch (const TimeoutError&) {
    return false;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): all ranks see the store go.
  }
  return true;
}

void CoordinatorClient::synchronize() {
  try {
    if (client_) ask_briefly(encode(Topic::Identify, std::vector<int>{}), Seconds{0.5});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody else to tell.
  }
}

std::vector<std::string> CoordinatorClient::describe(const std::vector<int>& ranks) {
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

}  // namespace rankwise::coordinator
