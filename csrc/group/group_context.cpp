#include "group/group_context.h"

#include <fmt/format.h>

#include "base/hooks.h"
#include "diagnostics/status_codec.h"

namespace rankwise::group {

GroupContext::GroupContext(Identity identity, Seconds timeout, coordinator::ClientPtr coordinator,
                           std::weak_ptr<coordinator::CoordinatorClient> world,
                           RecentFailure& recent, std::function<bool()> is_replaced)
    : client(std::move(identity), coordinator, std::move(world)),
      errors(client, recent, [this] { stalls.keep_waits(); }),
      stalls(client, errors, mismatches, timeout),
      is_replaced_(std::move(is_replaced)),
      job_size_(coordinator->job_info().view.member_hosts().size()),
      subscribed_(std::move(coordinator)),
      subscribed_world_(client.world_coordinator()) {
  subscribed_->subscribe(*this);
  if (subscribed_world_) subscribed_world_->subscribe(world_listener_);
}

void GroupContext::unsubscribe() {
  if (const auto coordinator = std::move(subscribed_)) coordinator->unsubscribe(*this);
  if (const auto world = std::move(subscribed_world_)) world->unsubscribe(world_listener_);
}

GroupStatus GroupContext::status(bool brief) const {
  GroupStatus status{identity().id, errors.failed() ? errors.failure().message : "", is_replaced_(),
                     recorder.read(identity().global_ranks, brief)};
  const std::lock_guard lock(mutex_);
  status.activity = recorder.activity();
  status.backend = backend_;
  status.encrypts_arrays = encrypts_arrays_;
  return status;
}

void GroupContext::note_backend(std::string name, bool encrypts_arrays) {
  const std::lock_guard lock(mutex_);
  backend_ = std::move(name);
  encrypts_arrays_ = encrypts_arrays;
}

void GroupContext::note_origin(std::string origin) {
  const std::lock_guard lock(mutex_);
  origin_ = std::move(origin);
}

void GroupContext::connection_failed(int rank, Failure::Kind kind, std::string_view verb,
                                     std::string_view details) {
  const Identity& group = identity();
  errors.fail({kind,
               fmt::format("{} {} {} in group \"{}\": {}", client.own_name(), verb,
                           client.name({rank}), group.id, details),
               group.to_global({group.rank, rank})});
}

void GroupContext::on_event(const Event& event) {
  using enum Event::Kind;
  if (event.kind != RankLost && event.kind != CoordinatorLost && event.group != identity().id)
    return;
  if (event.kind == CoordinatorLost) lost_coordinator = true;
  if (event.kind == PeerMessage) return oob.on_message(event);
  if (event.kind == Refused) return mismatches.on_refusal(event);
  errors.on_event(event);
}

std::string GroupContext::answer(Query query, const std::string& group) const {
  using enum Query;
  if (query == Status || query == History)
    return diagnostics::encode_status(status(query == Status), job_size_);
  if (query == UserLine) {
    if (group != identity().id) return "";
    const std::lock_guard lock(mutex_);
    return origin_.empty() ? hooks::user_line_of(caller_) : origin_;
  }
  const bool has_left = client.coordinator() == nullptr;
  return has_left || (query == Progress && group != identity().id) ? "" : stalls.answer(query);
}

}  // namespace rankwise::group
