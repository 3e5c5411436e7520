#include "rpc/call_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace rankwise::rpc {
namespace {

using detail::Link;

/// A caller waits while a link has this much unanswered, which bounds the queues at both ends.
/// Each depth has as much, for the reason that the RequestQueue gives.
constexpr std::size_t kMostCalls = 4096;
constexpr std::size_t kMostBytes = std::size_t{256} << 20;

/// Each level holds a thread, so runaway recursion must end.
constexpr int kMostDepth = 256;

/// The table whose request this thread took last, and the depth of the calls that it makes there.
thread_local const CallTable* serving = nullptr;
thread_local int nested_depth = 0;

/// Returns false if the deadline passed first.
bool wait_until_sent(const std::future<void>& released, const Deadline& deadline) {
  if (!released.valid()) return true;
  while (released.wait_for(deadline.slice()) != std::future_status::ready) {
    if (deadline.passed()) return false;
    check_interrupt();
  }
  return true;
}

}  // namespace

CallTable::CallTable(const detail::NodeOptions& options)
    : max_message_bytes_(options.max_message_bytes),
      reports_ends_(options.reports_ends),
      in_order_(options.in_order),
      requests_(options.most_running),
      connections_(options.token, options.max_message_bytes, *this) {}

CallTable::~CallTable() { close("it was closed"); }

std::size_t CallTable::checked_size(const detail::Message& message) const {
  const std::size_t bytes = bytes_in(message);
  if (bytes <= max_message_bytes_) return bytes;
  throw std::invalid_argument(fmt::format("the message has {} bytes, and max_message_bytes is {}",
                                          bytes, max_message_bytes_));
}

void CallTable::wait_for_room(const std::vector<Link>& links) {
  std::unique_lock lock(mutex_);
  wait_for_room(links, 0, Deadline::never(), lock);
}

void CallTable::wait_for_room(const std::vector<Link>& links, int depth, const Deadline& deadline,
                              std::unique_lock<std::mutex>& lock) {
  const auto is_full = [depth](const Link& link) {
    const LinkState::Load& load = link->loads[depth];
    return load.calls >= kMostCalls || load.bytes >= kMostBytes;
  };
  if (!wait_on(changed_, lock, deadline,
               [&] { return closed_ || std::ranges::none_of(links, is_full); })) {
    const Link& link = *std::ranges::find_if(links, is_full);
    throw TimeoutError(
        fmt::format("a call was not sent within {:g} s, because {} has {} earlier ones unanswered",
                    deadline.timeout().count(), link->name, link->loads[depth].calls),
        link->ranks);
  }
  if (closed_) throw AbortedError(*closed_);
}

std::vector<detail::Call> CallTable::call(const std::vector<detail::Node::Order>& orders,
                                          std::string_view handler, Seconds timeout) {
  const Deadline deadline(checked_timeout(timeout));
  const int depth = serves_here() && !in_order_ ? nested_depth : 0;
  if (depth > kMostDepth) {
    throw std::invalid_argument(fmt::format("calls are nested more than {} deep", kMostDepth));
  }
  std::vector<Link> needing_room;
  for (const auto& [link, message] : orders) {
    checked_size(message);
    if (!in_order_) needing_room.push_back(link);
  }

  std::vector<detail::Call> calls;
  std::vector<std::future<void>> releases;
  std::vector<std::weak_ptr<OutgoingMessage>> sending;
  std::vector<std::pair<Link, std::shared_ptr<const OutgoingMessage>>> messages;
  std::unique_lock lock(mutex_);
  wait_for_room(needing_room, depth, deadline, lock);
  const std::uint64_t id = ++next_id_;
  const MessageHeader header{MessageHeader::Call, id, depth, std::string(handler)};
  for (const auto& [link, message] : orders) {
    const auto state = std::make_shared<CallState>();
    calls.emplace_back(state);
    if (link->loss) {
      state->finish(*link->loss);
      continue;
    }
    const std::size_t bytes = bytes_in(message);
    link->unanswered[id] = {state, header.handler, depth, bytes};
    ++link->loads[depth].calls;
    link->loads[depth].bytes += bytes;
    count_locked(1);
    auto outgoing = std::make_shared<OutgoingMessage>(header, message);
    releases.push_back(outgoing->released());
    sending.push_back(outgoing);
    messages.emplace_back(link, std::move(outgoing));
  }
  lock.unlock();

  connections_.loop().post([this, id, deadline, messages = std::move(messages)]() mutable {
    for (auto& [link, outgoing] : messages) {
      if (link->write) link->write(std::move(outgoing));
      if (!link->write || std::isinf(deadline.timeout().count())) continue;
      const auto fire = [this, id, deadline, raw = link.get()] {
        time_out(*raw, id, deadline.timeout());
      };
      link->timers.try_emplace(id, connections_.loop(), fire)
          .first->second.start(deadline.left() + std::chrono::milliseconds(2));  // libuv truncates.
    }
    messages.clear();
  });
  // The caller may change the messages' memory once this has returned or thrown.
  try {
    const auto is_sent = [&](const auto& release) { return wait_until_sent(release, deadline); };
    if (!std::ranges::all_of(releases, is_sent)) abandon(sending);
  } catch (...) {
    abandon(sending);
    throw;
  }
  return calls;
}

void CallTable::abandon(const std::vector<std::weak_ptr<OutgoingMessage>>& messages) {
  connections_.loop().call([&] {
    for (const auto& each : messages) {
      if (const auto outgoing = each.lock()) outgoing->abandon();
    }
  });
}

void CallTable::time_out(LinkState& link, std::uint64_t id, Seconds timeout) {
  std::unique_lock lock(mutex_);
  const auto state = link.unanswered.at(id).state;
  lock.unlock();
  state->finish(Failure{Failure::Timeout,
                        fmt::format("{} did not answer within {:g} s; the call may still run",
                                    link.name, timeout.count()),
                        link.ranks});
}

std::optional<detail::IncomingCall> CallTable::take() {
  auto request = requests_.take();
  serving = request ? this : nullptr;
  if (request) nested_depth = request->depth + 1;
  return request;
}

bool CallTable::serves_here() const { return serving == this; }

void CallTable::reply(const detail::IncomingCall& request, detail::Message message, bool raised) {
  // An error must get through however low the limit is.
  if (!raised || bytes_in(message) > ConnectionManager::kLeastLimit) checked_size(message);
  auto outgoing = std::make_shared<OutgoingMessage>(
      MessageHeader{raised ? MessageHeader::Raised : MessageHeader::Result, request.id},
      std::move(message));
  const std::future<void> release = outgoing->released();
  connections_.loop().post([link = request.link, outgoing = std::move(outgoing)]() mutable {
    if (link->write) link->write(outgoing);
    outgoing.reset();
  });
  requests_.answered(request.depth);
  count(-1);
  wait_until_sent(release, Deadline::never());  // Heartbeats end a link that has stalled.
}

void CallTable::received(const Link& link, MessageHeader header, std::vector<detail::Block> parts) {
  const bool abandoned = header.kind == MessageHeader::AbandonedCall;
  if (header.kind == MessageHeader::Call || abandoned) {
    count(1);
    return requests_.add({link, link->number, std::nullopt, header.id, header.depth,
                          std::move(header.handler), std::move(parts), abandoned});
  }
  std::unique_lock lock(mutex_);
  const auto entry = link->unanswered.extract(header.id);
  if (!entry) throw Error("it answered a call that was not made");
  const LinkState::Unanswered& call = entry.mapped();
  LinkState::Load& load = link->loads[call.depth];
  if (load.calls >= kMostCalls || load.bytes >= kMostBytes) changed_.notify_all();
  --load.calls;
  load.bytes -= call.bytes;
  lock.unlock();
  call.state->finish(detail::Reply{header.kind == MessageHeader::Raised, std::move(parts)});
  link->timers.erase(header.id);
  count(-1);
}

void CallTable::ended(const Link& link, const std::string& reason) {
  link->timers.clear();
  std::unique_lock lock(mutex_);
  const Failure loss =
      closed_
          ? Failure{Failure::Aborted, *closed_}
          : Failure{Failure::PeerLost, fmt::format("lost {}: {}", link->name, reason), link->ranks};
  link->loss = loss;
  link->loads.clear();
  const auto unanswered = std::exchange(link->unanswered, {});
  changed_.notify_all();
  lock.unlock();
  if (reports_ends_) requests_.add({link, link->number, reason});
  for (const auto& [id, call] : unanswered) call.state->finish(loss);
  count(-static_cast<int>(unanswered.size()));
}

void CallTable::count(int change) {
  const std::lock_guard lock(mutex_);
  count_locked(change);
}

void CallTable::count_locked(int change) {
  unfinished_ += change;
  if (change > 0) ++begun_;
  if (unfinished_ == 0) changed_.notify_all();
}

std::optional<std::uint64_t> CallTable::wait_until_idle(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  if (!wait_on(changed_, lock, deadline, [this] { return closed_ || unfinished_ == 0; })) {
    return std::nullopt;
  }
  if (closed_) throw AbortedError(*closed_);
  return begun_;
}

void CallTable::abandon_calls(std::string_view handler, const std::string& reason) {
  std::vector<std::shared_ptr<CallState>> states;
  const std::vector<Link> links = connections_.links();
  std::unique_lock lock(mutex_);
  for (const Link& link : links) {
    for (const auto& [id, call] : link->unanswered) {
      if (call.handler == handler) states.push_back(call.state);
    }
  }
  lock.unlock();
  for (const auto& state : states) state->finish(Failure{Failure::Aborted, reason});
}

void CallTable::close(const std::string& reason) {
  std::unique_lock lock(mutex_);
  if (!closed_) closed_ = reason;
  changed_.notify_all();
  lock.unlock();
  requests_.close();
  connections_.close();
}

}  // namespace rankwise::rpc
