// The public Group and Work, which are handles.

#include "rankwise/group.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "base/text.h"
#include "group/checks.h"
#include "group/group_impl.h"

namespace rankwise {
namespace {

using Strings = std::vector<std::string>;

Strings exchange(const Group& group, Op op) {
  Parts<std::string> received;
  op.inbox = &received;
  group.run(op);
  return received.take();
}

void check_members(const char* call, const std::vector<int>& ranks, const group::Identity& group) {
  if (ranks.empty()) throw std::invalid_argument(fmt::format("{} needs at least one rank", call));
  const std::string role = fmt::format("a rank for {}", call);
  std::vector<bool> listed(group.size());
  for (const int member : ranks) {
    group::check_rank(role.c_str(), member, group);
    if (listed[member]) {
      throw std::invalid_argument(fmt::format("{} has rank {} twice", call, member));
    }
    listed[member] = true;
  }
}

/// Makes a call. If this rank refuses it, the ranks that expect it are told.
template <class Make>
auto or_refuse(group::GroupImpl& core, const Op& op, Make make) {
  try {
    return make();
  } catch (const std::invalid_argument& error) {
    core.refuse(op, error.what());
    throw;
  } catch (const group::ReentrantCallError& error) {
    if (!group::is_message(op.kind)) core.refuse(op, error.what());
    throw;
  }
}

[[noreturn]] void raise_cancelled() {
  throw AbortedError("the receive was cancelled, and its message is left for the next receive");
}

Seconds above_zero(Seconds timeout) {
  if (timeout.count() > 0) return timeout;
  throw std::invalid_argument("timeout must be above 0 seconds");
}

}  // namespace

int Work::wait(std::optional<Seconds> timeout) const {
  return wait_on(state_->stream().value_or(nullptr), timeout);
}

int Work::wait_on(void* stream, std::optional<Seconds> timeout) const {
  const Deadline deadline = timeout ? Deadline(checked_timeout(*timeout)) : Deadline::never();
  const bool on_gpu = state_->stream().has_value();
  if (on_gpu) state_->fork_guard().require_same_process("Work");
  if (on_gpu && !timeout && !state_->done()) {
    if (const auto core = state_->core()) {
      core->require_healthy();
      state_->claim();
      const int sender = state_->precede(stream);
      core->require_healthy();  // The watchdog may have looked before the promise was made.
      return sender;
    }
  }
  if (!state_->done()) {
    state_->fork_guard().require_same_process("Work");
    group::require_not_reentrant();
    if (const auto core = state_->core()) {
      core->await(*state_, deadline);
    } else {
      state_->wait(deadline, [] {});
    }
    if (!state_->done()) {
      throw TimeoutError(fmt::format("the call has not finished within {:g} s; it is still running",
                                     deadline.timeout().count()));
    }
  }
  if (!state_->claim() && !on_gpu) raise_cancelled();
  if (const std::optional<Failure>& failure = state_->failure()) {
    if (const auto core = state_->core(); core && !state_->fork_guard().forked()) core->raise(*failure);
    failure->raise();
  }
  return state_->precede(stream);
}

bool Work::done() const { return state_->done(); }

bool Work::cancel() const {
  state_->fork_guard().require_same_process("Work");
  const auto core = state_->core();
  return core && core->cancel(state_);
}

void Work::add_done_callback(std::function<void()> callback) const {
  state_->fork_guard().require_same_process("Work");
  state_->add_done_callback(std::move(callback));
}

Group::Group(std::shared_ptr<group::GroupImpl> core) : impl_(std::move(core)) {}

int Group::rank() const { return impl_->identity().rank; }
int Group::size() const { return impl_->identity().size(); }
Seconds Group::timeout() const { return impl_->timeout(); }
void Group::set_timeout(Seconds timeout) const { impl_->set_timeout(above_zero(timeout)); }
int Group::local_rank() const { return impl_->local_rank(); }
const std::string& Group::backend() const { return impl_->backend_name(); }
std::optional<int> Group::device() const { return impl_->device(); }
const std::string& Group::id() const { return impl_->identity().id; }
const std::vector<int>& Group::global_ranks() const { return impl_->identity().global_ranks; }
const std::string& Group::master_addr() const { return impl_->job().master_addr; }
int Group::master_port() const { return impl_->job().master_port; }
std::string Group::address() const { return impl_->job().address(); }
bool Group::closed() const { return impl_->closed(); }
bool Group::failed() const { return impl_->failed(); }

int Group::run(const Op& op) const {
  return or_refuse(*impl_, op, [&] { return impl_->run(op); });
}

Work Group::start(const Op& op) const {
  return Work(or_refuse(*impl_, op, [&] { return impl_->start(op); }));
}

Work Group::enqueue(const Op& op) const {
  return Work(or_refuse(*impl_, op, [&] { return impl_->enqueue(op, false); }));
}

void Group::refuse(std::string_view reason) const { impl_->refuse(Op::barrier(), reason); }
void Group::refuse(std::span<const Op> messages, std::string_view reason) const {
  const auto has_peer = [this](const Op& op) {
    return (op.peer >= 0 && op.peer < size()) || (op.peer == kAnySource && !group::is_send(op));
  };
  if (!std::ranges::all_of(messages, has_peer)) return;
  for (const Op& message : messages) {
    if (group::is_message(message.kind)) impl_->refuse(message, reason);
  }
}
void Group::drain() const { impl_->drain(); }
void Group::abort(std::string_view reason) const { impl_->abort(reason); }
void Group::close(bool drain) const { impl_->close(drain); }

std::vector<Work> Group::batch_p2p(std::span<const Op> ops) const try {
  std::vector<Work> works;
  works.reserve(ops.size());
  for (auto& call : impl_->start_messages(ops)) works.push_back(Work(std::move(call)));
  return works;
} catch (const std::invalid_argument& error) {
  refuse(ops, error.what());
  throw;
}

std::string Group::broadcast_object(std::string_view object, int src) const {
  return std::move(
      exchange(*this, {.kind = OpKind::BroadcastObject, .input = object, .peer = src}).front());
}

Strings Group::all_gather_object(std::string_view object) const {
  return exchange(*this, {.kind = OpKind::AllGatherObject, .input = object});
}

Strings Group::gather_object(std::string_view object, int dst) const {
  return exchange(*this, {.kind = OpKind::GatherObject, .input = object, .peer = dst});
}

std::string Group::scatter_object(const Strings& objects, int src) const {
  const std::vector<ConstBuffer> parts(objects.begin(), objects.end());
  return std::move(
      exchange(*this, {.kind = OpKind::ScatterObject, .peer = src, .parts = parts}).front());
}

void Group::send_object(std::string_view object, int dst, std::int64_t tag) const {
  run({.kind = OpKind::SendObject, .input = object, .peer = dst, .tag = tag});
}

std::string Group::recv_object(int src, std::int64_t tag) const {
  return std::move(exchange(*this, {.kind = OpKind::RecvObject, .peer = src, .tag = tag}).front());
}

Group Group::shrink(std::optional<Seconds> timeout) const { return Group(impl_->shrink(timeout)); }

std::vector<CallRecord> Group::history() const { return impl_->history(); }

void Group::export_trace(const std::filesystem::path& path) const {
  const std::string trace = to_trace(impl_->histories());
  if (std::ofstream(path) << trace << std::flush) return;
  throw std::filesystem::filesystem_error("cannot write the trace", path,
                                          {errno, std::generic_category()});
}

std::optional<Group> Group::split(std::optional<std::int64_t> color,
                                  std::optional<std::int64_t> key) const {
  auto core = or_refuse(*impl_, Op::barrier(), [&] {
    return impl_->split(color, key.value_or(rank()), backends::Signature::kSplit, 0);
  });
  return core ? std::optional(Group(std::move(core))) : std::nullopt;
}

std::optional<Group> Group::new_group(const std::vector<int>& ranks) const {
  auto core = or_refuse(*impl_, Op::barrier(), [&] {
    check_members("new_group", ranks, impl_->identity());
    const auto place = std::ranges::find(ranks, rank());
    return impl_->split(place != ranks.end() ? std::optional<std::int64_t>(0) : std::nullopt,
                        place - ranks.begin(), backends::Signature::kNewGroup,
                        fingerprint(encode(ranks)) | 1);
  });
  return core ? std::optional(Group(std::move(core))) : std::nullopt;
}

Group Group::subgroup(const std::vector<int>& ranks, std::optional<Seconds> timeout) const {
  check_members("subgroup", ranks, impl_->identity());
  if (std::ranges::find(ranks, rank()) == ranks.end()) {
    throw std::invalid_argument(
        fmt::format("only the listed ranks call subgroup, and rank {} is not one", rank()));
  }
  return Group(impl_->subgroup(ranks, above_zero(timeout.value_or(impl_->timeout()))));
}

}  // namespace rankwise
