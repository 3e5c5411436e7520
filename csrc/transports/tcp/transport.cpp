#include "transports/tcp/transport.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <array>
#include <random>

#include "base/failure.h"
#include "base/limits.h"
#include "transports/tcp/connection.h"

namespace rankwise::transports::tcp {
namespace {

/// With more peers than this, a rank has enough flows already, and would run out of descriptors.
constexpr int kMostStriping = 16;
/// While a caller polls one socket, the others are looked at once in this many steps.
constexpr unsigned kStepsPerEpoll = 8;

Fd checked_descriptor(int descriptor) {
  if (descriptor < 0) throw_errno("start the tcp backend");
  return Fd(descriptor);
}

}  // namespace

Transport::Transport(const Options& options)
    : context_{{options.secret},
               options.encrypts_arrays,
               options.heartbeat_timeout / 8,
               checked_descriptor(epoll_create1(EPOLL_CLOEXEC))},
      listener_(context_, options.address,
                [this](const Hello& hello, std::unique_ptr<Stream> stream) {
                  const auto wanted = connections_.find(hello.connection);
                  if (wanted != connections_.end())
                    wanted->second->adopt(hello.stream, std::move(stream));
                }),
      heartbeat_timeout_(options.heartbeat_timeout),
      tick_(std::clamp(options.heartbeat_timeout / 8, Seconds{0.1}, Seconds{1})),
      timer_(checked_descriptor(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK))) {
  std::random_device random;
  last_id_ = std::uniform_int_distribution<std::uint64_t>()(random);
  const std::int64_t nanoseconds = std::chrono::round<std::chrono::nanoseconds>(tick_).count();
  const timespec period{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  const itimerspec schedule{period, period};
  timerfd_settime(timer_.get(), 0, &schedule, nullptr);
  epoll_event wanted{EPOLLIN, {.ptr = &timer_}};
  epoll_ctl(context_.epoll.get(), EPOLL_CTL_ADD, timer_.get(), &wanted);
  progress_thread = start_thread("rankwise-tcp", [this] { run_progress_thread(); });
}

std::unique_ptr<transports::Connection> Transport::open() {
  return std::make_unique<Connection>(shared_from_this());
}

std::uint64_t Transport::add(Connection& connection) {
  active_.reserve(2 * connections_.size() + 1);  // So activate() cannot fail.
  connections_.emplace(++last_id_, &connection);
  return last_id_;
}

void Transport::remove(Connection& connection) {
  connections_.erase(connection.id());
  std::erase(active_, &connection);
}

void Transport::activate(Connection& connection) {
  if (!std::exchange(connection.is_active, true)) active_.push_back(&connection);
}

bool Transport::reserve_streams() {
  if (striping_ == kMostStriping) return false;
  ++striping_;
  return true;
}

bool Transport::step() {
  collect_events();
  return advance_active();
}

bool Transport::step_for(Connection& connection) {
  if (++steps_ % kStepsPerEpoll == 0 || connection.needs_events()) return step();
  connection.expect_input();
  activate(connection);
  return advance_active();
}

void Transport::collect_events() {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(context_.epoll.get(), events.data(), events.size(), 0);
  bool calls = false;
  bool greets = false;
  bool ticks = false;
  // Acting on one event could destroy the stream of another, so they are all noted first.
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    if (event.data.ptr == &listener_) {
      calls = true;
    } else if (event.data.ptr == &timer_) {
      ticks = true;
    } else {
      Stream& stream = *static_cast<Stream*>(event.data.ptr);
      stream.on_events(event.events);
      greets |= stream.owner == nullptr;
      if (stream.owner != nullptr) activate(*stream.owner);
    }
  }
  if (ticks) tick();
  // A tick tries again what a shortage has stopped, since epoll will not repeat its report.
  if (calls || greets || ticks) accept_callers();
}

bool Transport::advance_active() {
  bool moved = false;
  std::erase_if(active_, [&](Connection* connection) {
    const bool advanced = connection->advance();
    moved |= advanced;
    connection->is_active = advanced && connection->has_work();
    return !connection->is_active;
  });
  return moved;
}

void Transport::accept_callers() {
  std::string problem;
  try {
    listener_.advance();
    const int error = listener_.accept_all(connections_.size() + kStreams * kMostStriping);
    if (error != 0) problem = explain_errno(error);
  } catch (const std::exception&) {
    problem = Failure::current().message;
  }
  if (problem.empty()) return;
  for (const auto& [id, connection] : connections_) {
    if (connection->awaits_call())
      connection->shut_down("cannot accept the connection: " + problem);
  }
}

void Transport::tick() {
  std::uint64_t missed = 0;
  if (read(timer_.get(), &missed, sizeof missed) <= 0) return;
  listener_.drop_overdue();
  for (const auto& [id, connection] : connections_)
    connection->check_link(tick_, heartbeat_timeout_);
}

std::shared_ptr<transports::Transport> make_transport(const Options& options) {
  require_descriptors(5, "start the tcp backend");
  return std::make_shared<Transport>(options);
}

}  // namespace rankwise::transports::tcp
