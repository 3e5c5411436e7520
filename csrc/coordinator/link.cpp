#include "coordinator/link.h"

#include <fmt/format.h>

#include "base/log.h"
#include "coordinator/connect.h"
#include "net/address.h"

namespace rankwise::coordinator {
namespace {

/// How long a rank that is leaving waits for an announced move, to deliver its last events.
constexpr Seconds kLastEventsTime{1};
/// How long a rank that has become the coordinator waits for the others to leave too.
constexpr Seconds kSuccessorLinger{0.25};

}  // namespace

Link::Link(std::shared_ptr<net::Loop> loop, net::Key key, const GroupRecords& groups, Events events)
    : loop_(std::move(loop)),
      key_(std::move(key)),
      groups_(groups),
      events_(std::move(events)),
      heartbeat_timeout_(env::heartbeat_timeout()) {}

Link::~Link() {
  const NoInterruptScope uninterrupted;
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kLastEventsTime, [this] {
    return state_ != State::HandingOver && (state_ != State::Searching || !close_info_.goodbye);
  });
  closing_ = true;
  changed_.notify_all();
  lock.unlock();
  if (searcher_.joinable()) searcher_.join();
  if (current_) current_->client->close();  // Until it is closed, its thread may use the members.
  if (standby_) close_standby();
}

void Link::close_standby() {
  const auto on_loop = [this](auto task) { return [this, task] { return loop_->call(task); }; };
  loop_->call([this] { standby_->retire(); });
  poll_until(Deadline(kSuccessorLinger), on_loop([this] { return !standby_->is_coordinating(); }));
  shut_down(*loop_, standby_->coordinator(), standby_->server());
  loop_->call([this] { standby_.reset(); });
}

net::Client::Options Link::options_for(Attempt& attempt) {
  net::Client::Options options = client_options(key_);
  options.client_info.heartbeat_timeout = heartbeat_timeout_;
  options.notification = [this, &attempt](std::string_view payload) {
    for (const Event& event : decode<std::vector<Event>>(payload)) on_event(attempt, event);
  };
  options.ended = [this, &attempt](const net::CloseInfo& close_info) {
    attempt.close_info = close_info;
    on_end(attempt);
  };
  return options;
}

std::optional<std::string> Link::join(const net::Endpoint& store, Topic topic, JoinRequest request,
                                      const StandbyOptions* standby, const Deadline& deadline,
                                      std::string& why, const std::function<void()>& check) {
  auto attempt = std::make_shared<Attempt>();
  attempt->client = net::Client::connect(loop_, store, options_for(*attempt), deadline, why);
  if (!attempt->client) return std::nullopt;
  {
    const std::lock_guard lock(mutex_);
    current_ = attempt;
    followed_.endpoint = store;
    address_ = attempt->client->local_address();
  }
  request_ = std::move(request);
  try {
    if (standby) open_standby(attempt->client->local_address(), *standby);
  } catch (const Error& error) {
    if (topic != Topic::Join) throw;
    request_.problem = {Failure::Rendezvous,
                        fmt::format("{} cannot take part: {}",
                                    describe_rank(request_.rank, Process::self()), error.what()),
                        {request_.rank}};
  }
  return attempt->client->call(encode(topic, request_), deadline, check);
}

void Link::open_standby(const std::string& address, const StandbyOptions& options) {
  Fd listener = Standby::listen(address, options);
  request_.standby = {address, net::local_endpoint(listener).port};
  request_.standby_on_all_interfaces = options.on_all_interfaces;
  loop_->call([&] {
    standby_ = std::make_unique<Standby>(*loop_, std::move(listener), key_, options, request_,
                                         heartbeat_timeout_);
  });
}

void Link::start(const Admittance& admittance) {
  request_.rank = admittance.rank;
  request_.backend = admittance.backend;
  request_.job = admittance.job_id;
  start(admittance.job);
}

void Link::start(const JobInfo& job) {
  loop_->call([&] {
    {
      const std::lock_guard lock(mutex_);
      // On the store's host, the store's name often leads to loopback.
      if (net::is_loopback(address_) && !job.store_address.empty()) address_ = job.store_address;
    }
    const bool has_keys = !standby_ || standby_->rosters().origin == job.store_process;
    attach(std::shared_ptr(current_),
           {followed_.endpoint, job.host_rank, job.store_process, has_keys});
  });
}

std::shared_ptr<Link::Attempt> Link::attach(const std::shared_ptr<Attempt>& attempt,
                                            Followed followed) {
  // A newcomer's host may not know the name by which this one has reached the coordinator.
  const std::string& address = attempt->client->remote_address();
  followed.address = {address.empty() ? followed.endpoint.host : address, followed.endpoint.port};
  if (standby_) standby_->attach(request_, followed.address);
  std::unique_lock lock(mutex_);
  auto replaced = std::exchange(current_, attempt);
  followed_ = std::move(followed);
  for (std::string& message : std::exchange(unsent_, {})) {
    attempt->client->notify(std::move(message));
  }
  state_ = attempt->hands_over ? State::HandingOver : State::Attached;
  changed_.notify_all();
  lock.unlock();
  if (attempt->close_info || attempt->dismissal) on_end(*attempt);
  return replaced;
}

void Link::on_event(Attempt& attempt, const Event& event) {
  if (attempt.dismissal) return;
  if (event.kind == Event::Roster) return on_update(attempt, decode<RosterUpdate>(event.text));
  if (event.kind != Event::CoordinatorLost && event.kind != Event::Dismissed) {
    return events_.event(event);
  }
  if (!event.failure) throw Error("received a malformed event");
  attempt.dismissal = event;
  on_end(attempt);
}

void Link::on_update(Attempt& attempt, RosterUpdate update) {
  if (!standby_) return;
  std::unique_lock lock(mutex_);
  if (net::is_loopback(address_) && !update.store_address.empty()) address_ = update.store_address;
  attempt.hands_over |= update.hands_over;
  if (attempt.hands_over && state_ == State::Attached) state_ = State::HandingOver;
  lock.unlock();
  standby_->update(std::move(update));
  // In a handover this is the last notification, so the coordinator has all that came before.
  if (const auto& list = standby_->rosters().list; list.size() > 1) {
    attempt.client->notify(encode(Topic::Acknowledge, list.back().number));
  }
}

void Link::on_end(const Attempt& attempt) {
  std::unique_lock lock(mutex_);
  const bool is_followed = state_ == State::Attached || state_ == State::HandingOver;
  if (&attempt != current_.get() || !is_followed || closing_) return;
  const std::optional<Event>& dismissal = attempt.dismissal;
  const net::CloseInfo end =
      dismissal ? net::CloseInfo{.reason = dismissal->failure->message} : *attempt.close_info;
  Failure failure = dismissal ? *dismissal->failure : describe_loss(end);
  // Even a rank that was evicted looks for a successor: the coordinator may be the one cut off. If
  // the job has gone on without the rank, any standby says so.
  const bool is_out = end.refused || followed_.rank == request_.rank;
  lock.unlock();
  // The groups are told first, so a request that fails next finds the cause already recorded.
  events_.event({Event::Newcomers, "", {}, {}, encode(false)});
  if (!end.goodbye) events_.event({Event::CoordinatorLost, "", {}, failure});
  if (dismissal) attempt.client->leave();  // That ends the requests which wait on it.
  if (!is_out && !end.evicted && !standby_) failure.message += "\nshrink() needs that store.";

  lock.lock();
  close_info_ = end;
  knows_cause_ = end.evicted || (dismissal && dismissal->kind == Event::Dismissed);
  loss_ = std::move(failure);
  const bool searches = !is_out && standby_ && standby_->has_vote() && start_searcher();
  const bool proves_deaths = end.timely && (end.closed || end.goodbye);
  proof_deadline_ = Deadline(proves_deaths ? proof_time(heartbeat_timeout_) : Seconds{0});
  state_ = searches ? State::Searching : State::Gone;
  changed_.notify_all();
  lock.unlock();
  if (standby_) searches ? standby_->detach() : standby_->retire();
}

bool Link::start_searcher() {
  try {
    if (!searcher_.joinable() && !closing_) {
      searcher_ = start_thread("rankwise-search", [this] { run_searches(); });
    }
  } catch (const Error& error) {
    loss_.message += fmt::format("\nThis rank cannot look for the next one: {}", error.what());
  }
  return !closing_ && searcher_.joinable();
}

Failure Link::describe_loss(const net::CloseInfo& close_info) const {
  if (close_info.evicted) return evicted_error(request_.rank, Process::self());
  if (!followed_.rank) {
    return {Failure::PeerLost,
            fmt::format("the job's store at {} ({}) was lost: {}", followed_.endpoint.describe(),
                        followed_.process.describe(), close_info.reason)};
  }
  return {Failure::PeerLost,
          fmt::format("{} was lost: {}. It hosted the job's {}.",
                      describe_rank(*followed_.rank, followed_.process), close_info.reason,
                      followed_.has_keys ? "store" : "coordinator"),
          {*followed_.rank}};
}

void Link::run_searches() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this] { return closing_ || state_ == State::Searching; });
    if (closing_) return;
    lock.unlock();
    try {
      search();
    } catch (const std::exception&) {
      loop_->call([this, failure = Failure::current()] { give_up(failure); });
    }
    lock.lock();
  }
}

void Link::search() {
  const NoInterruptScope uninterrupted;
  Rejoin rejoin{request_, {}, {}};
  Contacts candidates;
  loop_->call([&] {
    rejoin.rosters = standby_->rosters();
    candidates = standby_->contacts();
    const std::lock_guard lock(mutex_);
    if (const auto own = candidates.by_rank.find(request_.rank); own != candidates.by_rank.end()) {
      rejoin.member.standby = own->second;
    }
    candidates.by_rank.erase(followed_.rank.value_or(-1));
    rejoin.groups = groups_.list(!close_info_.goodbye);
    rejoin.proof_time = proof_deadline_.left();
    if (!close_info_.goodbye) rejoin.lost = followed_.address;
  });

  std::map<const net::Client*, std::weak_ptr<Attempt>> attempts;
  const auto connect = [&](const net::Endpoint& standby) -> std::shared_ptr<net::Client> {
    const auto attempt = std::make_shared<Attempt>();
    attempt->client = net::Client::start(loop_, standby, options_for(*attempt));
    if (!attempt->client) return nullptr;
    attempts[attempt->client.get()] = attempt;
    return {attempt, attempt->client.get()};
  };
  const auto check = [this] {
    const std::lock_guard lock(mutex_);
    if (closing_) throw PeerLostError("this rank has left the job");
  };
  const SuccessorSearch::Successor found =
      SuccessorSearch(std::move(rejoin), candidates, heartbeat_timeout_, {connect, check}).run();
  log::write(log::Info, fmt::format("rank {} follows {}, the job's new coordinator", request_.rank,
                                    describe_rank(found.rank, found.process)));
  std::shared_ptr<Attempt> replaced;
  loop_->call([&] {
    events_.moved(standby_->rosters().list.back().members);
    replaced = attach(attempts.at(found.client.get()).lock(),
                      {candidates.by_rank.at(found.rank), found.rank, found.process, false});
  });
}

void Link::give_up(const Failure& failure) {
  std::unique_lock lock(mutex_);
  if (!knows_cause_) loss_ = failure;
  const bool is_news = close_info_.goodbye && !closing_;
  lock.unlock();
  standby_->retire();
  if (is_news) events_.event({Event::CoordinatorLost, "", {}, failure});
  lock.lock();
  state_ = State::Gone;
  changed_.notify_all();
}

void Link::notify(std::string message) {
  const std::lock_guard lock(mutex_);
  if (state_ == State::Attached || state_ == State::Joining) {
    current_->client->notify(std::move(message));
  } else if (state_ != State::Gone) {
    unsent_.push_back(std::move(message));
  }
}

std::string Link::call(const std::string& request, const Deadline& deadline,
                       const std::function<void()>& check, bool outlast_loss) {
  for (std::unique_lock lock(mutex_);;) {
    if (state_ == State::Gone ||
        (state_ == State::Searching && !close_info_.goodbye && !outlast_loss)) {
      throw net::Client::Disconnected(close_info_);
    }
    if (state_ != State::Attached) {
      if (deadline.passed()) throw TimeoutError("the job's coordinator is still moving");
      if (changed_.wait_for(lock, deadline.slice()) == std::cv_status::no_timeout) continue;
      lock.unlock();
      check_interrupt();
      if (check) check();
      lock.lock();
      continue;
    }
    auto attempt = current_;
    lock.unlock();
    try {
      return attempt->client->call(request, deadline, check);
    } catch (const net::Client::Disconnected& gone) {
      // A coordinator that says goodbye has answered either all the ranks of a round or none.
      const bool announced = gone.close_info.goodbye && !attempt->dismissal;
      if (!announced && !outlast_loss) throw;
    }
    attempt.reset();
    lock.lock();
    if (closing_) throw net::Client::Disconnected(close_info_);
  }
}

Failure Link::loss() const {
  const std::lock_guard lock(mutex_);
  return loss_;
}

std::string Link::own_address() const {
  const std::lock_guard lock(mutex_);
  return address_;
}

}  // namespace rankwise::coordinator
