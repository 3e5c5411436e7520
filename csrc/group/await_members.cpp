#include "group/await_members.h"

#include <fmt/format.h>

#include <stdexcept>

#include "group/error_messages.h"
#include "group/group_impl.h"

namespace rankwise::group {
namespace {

/// Notes the first loss of one of some ranks. A group that has failed takes no note of losses.
class LossWatch final : coordinator::CoordinatorClient::Listener {
 public:
  LossWatch(coordinator::ClientPtr client, std::vector<int> ranks)
      : client_(std::move(client)), ranks_(std::move(ranks)) {
    client_->subscribe(*this);
  }
  ~LossWatch() override { client_->unsubscribe(*this); }
  LossWatch(const LossWatch&) = delete;
  LossWatch& operator=(const LossWatch&) = delete;

  void require_no_loss() const {
    const std::lock_guard lock(mutex_);
    if (loss_) loss_->raise();
  }

 private:
  void on_event(const Event& event) override {
    if (event.kind != Event::RankLost && event.kind != Event::CoordinatorLost) return;
    const std::lock_guard lock(mutex_);
    if (loss_ || !event.failure) return;
    if (std::ranges::find_first_of(ranks_, event.failure->ranks) != ranks_.end()) {
      loss_ = event.failure;
    }
  }

  coordinator::ClientPtr client_;
  std::vector<int> ranks_;
  mutable std::mutex mutex_;
  std::optional<Failure> loss_;
};

}  // namespace

coordinator::Payloads barrier_among(GroupImpl& whole, const std::vector<int>& members,
                                    const std::string& id, std::string payload,
                                    const Deadline& deadline, const std::function<void()>& check) {
  const auto coordinator = whole.job->coordinator();
  if (!coordinator) throw AbortedError("the group was closed while another was being made of it");
  const auto place = std::ranges::find(members, whole.identity().rank) - members.begin();
  try {
    return coordinator->barrier(
        {id, static_cast<int>(place), static_cast<int>(members.size()), std::move(payload)},
        deadline, check);
  } catch (const TimeoutError& error) {
    if (error.ranks().empty()) throw;
    check();
    std::vector<int> absent;
    for (const int index : error.ranks()) absent.push_back(members[index]);
    report_absence_in_set_up(whole.context.client, absent, id, deadline.timeout()).raise();
  }
}

std::function<void()> await_members(GroupImpl& world, const std::string& id,
                                    const std::vector<int>& global_ranks, Seconds timeout) {
  world.fork_guard.require_same_process("group");
  GroupContext& context = world.context;
  const auto coordinator = world.job->coordinator();
  if (!coordinator) throw AbortedError("the world was closed while a group was being made of it");
  std::vector<int> members;
  for (const int global : global_ranks) {
    const auto rank = context.client.rank_of(global);
    if (!rank) throw std::invalid_argument(fmt::format("the world has no rank {}", global));
    members.push_back(*rank);
  }

  const auto losses = std::make_shared<LossWatch>(coordinator, global_ranks);
  const auto require_no_loss = [losses] { losses->require_no_loss(); };
  const auto check = [&] {
    require_no_loss();
    // A rank that has left with an error may still be running, and may come.
    const ErrorState::Departures left = context.errors.departures();
    std::vector<int> gone;
    std::ranges::copy_if(members, std::back_inserter(gone),
                         [&](int rank) { return left.contains(rank) && !left.at(rank); });
    if (gone.empty()) return;
    context.errors.peer_left_error(left, gone, fmt::format("the new group \"{}\"", id)).raise();
  };
  try {
    check();
    // Some ranks may have gone on without the barrier, so the next coordinator cannot serve it.
    if (context.lost_coordinator) return require_no_loss;
    barrier_among(world, members, id, "", Deadline(timeout), check);
  } catch (const TimeoutError& error) {
    if (!error.ranks().empty()) throw;
  } catch (const PeerLostError&) {
    check();  // If that passes, the coordinator alone is gone.
  }
  return require_no_loss;
}

}  // namespace rankwise::group
