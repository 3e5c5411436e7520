#include "coordinator/client.h"

#include <fmt/format.h>

#include "base/dtype_names.h"
#include "base/hooks.h"
#include "coordinator/link.h"

namespace rankwise::coordinator {
namespace {

constexpr std::size_t kMostReplayed = 64;

}  // namespace

CoordinatorClient::CoordinatorClient(int rank)
    : rank_(rank), job_info_{"", {0, {{rank, rank}}, {{0, 1}}}, std::nullopt, Process::self()} {}

CoordinatorClient::~CoordinatorClient() = default;

void CoordinatorClient::make_link(std::shared_ptr<net::Loop> loop, const net::Key& key) {
  // A rank that the old coordinator had given up on may have come to the new one.
  const auto moved = [this](const RankRuns& members) {
    const std::lock_guard lock(mutex_);
    std::erase_if(replayed_, [&](const Event& each) {
      return each.kind == Event::CoordinatorLost ||
             (each.kind == Event::RankLost && members.contains(each.ranks.front()));
    });
  };
  link_ =
      std::make_unique<Link>(std::move(loop), key, groups_,
                             Link::Events{[this](const Event& event) { on_event(event); }, moved});
}

void CoordinatorClient::set_job(const net::Key& key, JobInfo job_info) {
  secret_ = net::sign(key.secret, job_info.nonce);
  job_info_ = std::move(job_info);
}

std::shared_ptr<CoordinatorClient> CoordinatorClient::join(
    std::shared_ptr<net::Loop> loop, const net::Endpoint& store, const net::Key& key,
    const JoinRequest& request, const Deadline& deadline, std::string& why,
    const StandbyOptions* standby, const std::function<void()>& check) {
  auto self = std::make_shared<CoordinatorClient>(request.rank);
  self->make_link(std::move(loop), key);
  try {
    const auto reply =
        self->link_->join(store, Topic::Join, request, standby, deadline, why, check);
    if (!reply) return nullptr;
    self->set_job(key, decode<JobInfo>(*reply));
    self->link_->start(self->job_info_);
    return self;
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
}

std::shared_ptr<CoordinatorClient> CoordinatorClient::join_running(
    std::shared_ptr<net::Loop> loop, const net::Endpoint& coordinator, const net::Key& key,
    const JoinRequest& request, const Deadline& deadline, std::string& why,
    const StandbyOptions& standby, Admittance& admittance) {
  auto self = std::make_shared<CoordinatorClient>();
  self->make_link(std::move(loop), key);
  try {
    const auto reply =
        self->link_->join(coordinator, Topic::JoinRunning, request, &standby, deadline, why);
    if (!reply) return nullptr;
    admittance = decode<Admittance>(*reply);
    self->rank_ = admittance.rank;
    self->set_job(key, admittance.job);
    self->link_->start(admittance);
    return self;
  } catch (const net::Client::Disconnected& gone) {
    why = fmt::format("its coordinator was lost: {}", gone.what());
  } catch (const PeerLostError& error) {
    why = error.what();
  } catch (const TimeoutError& error) {
    why = error.what();
  }
  return nullptr;
}

std::string CoordinatorClient::answer_locked(Query query, const std::string& group) const {
  if (query == Query::DTypeNames) return dtype_names::encode_all();
  if (query == Query::Stack) return encode(hooks::stack_of(maker_));
  std::string text;
  for (const Listener* listener : listeners_) text += listener->answer(query, group);
  return query == Query::UserLine && text.empty() ? hooks::user_line_of(maker_) : text;
}

void CoordinatorClient::on_event(const Event& event) {
  if (event.kind == Event::View) {
    return groups_.note_view(event.group, decode<MembershipResult>(event.text));
  }
  if (event.kind == Event::Newcomers) return newcomers_wait_.store(decode<bool>(event.text));
  const std::lock_guard lock(mutex_);
  if (event.kind == Event::Query) {
    Reader in(event.text);
    const auto id = in.get<std::uint32_t>();
    return notify(encode(Topic::Answer, id, answer_locked(in.get<Query>(), event.group)));
  }
  const bool is_loss = event.kind == Event::RankLost || event.kind == Event::CoordinatorLost;
  if (listeners_.empty() || is_loss) replayed_.push_back(event);
  // A loss matters to a new group only if it came just after the group's members were decided.
  if (replayed_.size() > kMostReplayed && !listeners_.empty()) replayed_.erase(replayed_.begin());
  for (Listener* listener : listeners_) listener->on_event(event);
}

std::string CoordinatorClient::own_address() const {
  return link_ ? link_->own_address() : "127.0.0.1";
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
  if (link_) link_->notify(std::move(message));
}

void CoordinatorClient::opt_out(const std::string& group, const RankRuns& members) {
  groups_.release(group);
  notify(encode(Topic::OptOut, group, members));
}

Payloads CoordinatorClient::barrier(const BarrierRequest& request, const Deadline& deadline,
                                    const std::function<void()>& check) {
  if (request.count == 1) {
    return decode_payloads(request.payload.empty() ? "" : encode(0, request.payload));
  }
  try {
    return decode_payloads(link_->call(encode(Topic::Barrier, request), deadline, check));
  } catch (const net::Client::Disconnected& gone) {
    if (check) check();
    throw PeerLostError(
        fmt::format("a new group needs the job's store, which is gone: {}", gone.what()));
  }
}

MembershipResult CoordinatorClient::next_view(const MembershipRequest& request,
                                              const std::function<void()>& check) {
  if (!link_) return {{request.epoch + 1, request.members, {{0, 1}}}, {}, request.error};
  try {
    // The coordinator enforces the timeout, and the heartbeats detect its loss.
    return decode<MembershipResult>(
        link_->call(encode(Topic::Membership, request), Deadline::never(), check, true));
  } catch (const net::Client::Disconnected&) {
    link_->loss().raise();
  }
}

std::pair<JobSnapshot, Payloads> CoordinatorClient::histories() {
  const auto ask = [this](const auto&... request) {
    return link_->call(encode(request...), Deadline(5 * query_timeout(Query::History)));
  };
  try {
    if (link_) {
      Payloads answers = decode_payloads(ask(Topic::Query, Query::History, ""));
      return {decode<std::vector<JobSnapshot>>(ask(Topic::Snapshot)).at(0), std::move(answers)};
    }
  } catch (const net::Client::Disconnected&) {  // NOLINT(bugprone-empty-catch): as without one.
  }
  const std::lock_guard lock(mutex_);
  return {{0, {{{}, Process::self(), rank_}}}, {{rank_, answer_locked(Query::History, "")}}};
}

std::string CoordinatorClient::ask_briefly(const std::string& request, Seconds limit) {
  const NoInterruptScope uninterrupted;  // This is part of reporting an error, and may hold locks.
  // Given the deadline itself, the client would go on to wait for the server to confirm its
  // cancellation.
  return link_->call(request, Deadline::never(), [deadline = Deadline(limit)] {
    if (deadline.passed()) throw TimeoutError("the store did not answer");
  });
}

std::string CoordinatorClient::ask_ranks(Query query, const std::string& group) {
  return ask_briefly(encode(Topic::Query, query, group), 2 * query_timeout(query));
}

Payloads CoordinatorClient::query(Query query, const std::string& group) {
  try {
    if (link_) return decode_payloads(ask_ranks(query, group));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as without a store.
  }
  return {};
}

bool CoordinatorClient::await_delivery() {
  try {
    // The first query may share a round that began before the events were relayed.
    for (int round = 0; link_ && round < 2; ++round) ask_ranks(Query::Waits, {});
  } catch (const TimeoutError&) {
    return false;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): all ranks see the store go.
  }
  return true;
}

void CoordinatorClient::synchronize() {
  try {
    if (link_) ask_briefly(encode(Topic::Identify, std::vector<int>{}), Seconds{0.5});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody else to tell.
  }
}

std::vector<std::string> CoordinatorClient::describe(const std::vector<int>& ranks) {
  std::vector<Process> processes(ranks.size(), Process::self());
  try {
    if (link_) {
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
