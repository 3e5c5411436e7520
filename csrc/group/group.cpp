// The methods of Group that are not in calls.cpp.
#include "rankwise/group.h"

#include <fmt/format.h>

#include <fstream>

#include "diagnostics/status_codec.h"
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

Seconds above_zero(Seconds timeout) {
  if (timeout.count() > 0) return timeout;
  throw std::invalid_argument("timeout must be above 0 seconds");
}

}  // namespace

Group::Group(std::shared_ptr<group::GroupImpl> impl) : impl_(std::move(impl)) {}

int Group::rank() const { return impl_->identity().rank; }
int Group::size() const { return impl_->identity().size(); }
Seconds Group::timeout() const { return impl_->context.stalls.timeout(); }
void Group::set_timeout(Seconds timeout) const {
  impl_->context.stalls.set_timeout(above_zero(timeout));
}
int Group::local_rank() const { return impl_->identity().local_rank(); }
const std::string& Group::backend() const { return impl_->backend_name(); }
std::optional<int> Group::device() const { return impl_->gpu->device(); }
const std::string& Group::id() const { return impl_->identity().id; }
const std::vector<int>& Group::global_ranks() const { return impl_->identity().global_ranks; }
const std::string& Group::master_addr() const { return impl_->job->master_addr; }
int Group::master_port() const { return impl_->job->master_port; }
std::string Group::address() const { return impl_->job->address(); }
bool Group::joined() const { return impl_->job->joined; }
bool Group::closed() const { return impl_->closed(); }
bool Group::failed() const { return impl_->context.errors.failed(); }

std::string Group::derive_secret(std::string_view label) const {
  const auto coordinator = impl_->job->coordinator();
  if (!coordinator) throw AbortedError("the group is closed");
  return net::sign(coordinator->secret(), encode("derived", label));
}

void Group::drain() const { impl_->drain(); }
void Group::close(bool drain) const { impl_->close(drain); }

void Group::abort(std::string_view reason) const {
  if (impl_->fork_guard.forked()) return;
  impl_->context.errors.abort(
      reason.empty() ? "called abort()"
                     : fmt::format("gave up: {}", reason.substr(0, group::kMaxReasonBytes)));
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

Group Group::subgroup(const std::vector<int>& ranks, std::optional<Seconds> timeout) const {
  return Group(group::subgroup(*impl_, ranks, above_zero(timeout.value_or(this->timeout()))));
}

Group Group::shrink(std::optional<Seconds> timeout) const {
  return Group(group::shrink(*impl_, timeout));
}

std::vector<CallRecord> Group::history() const { return impl_->context.status(false).calls; }

void Group::export_trace(const std::filesystem::path& path) const {
  impl_->fork_guard.require_same_process("group");
  JobStatus job;
  if (const auto coordinator = closed() ? nullptr : impl_->job->coordinator()) {
    job = std::apply(diagnostics::combine, coordinator->histories());
  } else {
    const Process self = Process::self();
    job = {{0, RankStatus::Answered, self.host, self.pid, {impl_->context.status(false)}}};
  }
  if (job.size() == 1) job.front().rank = impl_->identity().global_rank();
  const std::string trace = to_trace(job);
  if (std::ofstream(path) << trace << std::flush) return;
  throw std::filesystem::filesystem_error("cannot write the trace", path,
                                          {errno, std::generic_category()});
}

}  // namespace rankwise
