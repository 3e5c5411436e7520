#include "coordinator/job_state.h"

#include <fmt/core.h>

#include <algorithm>

namespace rankwise::coordinator {

Job::Job(net::Loop& loop, std::uint64_t number, std::vector<net::Peer*> members, bool rank_0_hosts)
    : number_(number),
      rank_0_hosts_(rank_0_hosts),
      members_(std::move(members)),
      lost_(size()),
      present_(size()),
      rolls_(loop, members_),
      musters_(loop, members_),
      flush_timer_(loop, [this] { flush(); }) {
  for (const net::Peer* member : members_) processes_.push_back(member->process());
}

void Job::relay(int rank, Notice notification) {
  if (notification.kind == Notice::RollCall) throw Error("it sent a notice that only the server may");
  if (notification.kind == Notice::Excuse) return musters_.excuse(rank, notification.group, notification.ranks[0]);
  if (notification.kind == Notice::Answer) return rolls_.take_answer(rank, notification.ranks[0], notification.text);
  const std::vector<int> receivers = std::exchange(notification.ranks, {rank});
  if (notification.kind != Notice::Letter) return announce(std::move(notification));
  if (receivers.front() < 0 || !is_present(receivers.front())) return;
  members_[receivers.front()]->notify(
      std::make_shared<const std::string>(encode(std::vector{std::move(notification)})));
}

void Job::announce(Notice notification) {
  const bool can_wait = notification.kind == Notice::Left || notification.kind == Notice::Refused;
  const auto says_the_same = [&](const Notice& other) {
    return other.kind == notification.kind && other.group == notification.group && other.text == notification.text &&
           !other.failure && !notification.failure;
  };
  if (can_wait && !outbox_.empty() && says_the_same(outbox_.back())) {
    outbox_.back().ranks.push_back(notification.ranks.front());
    return;
  }
  outbox_.push_back(std::move(notification));
  if (!can_wait) return flush();
  // A flush costs a write per member, so large jobs take longer between them.
  if (!flush_timer_.running()) flush_timer_.start(Seconds{20e-6 * present_});
}

void Job::flush() {
  if (outbox_.empty()) return;
  const auto payload = std::make_shared<const std::string>(encode(std::exchange(outbox_, {})));
  // Rank 0 hears last. It may host this store, and die of the news before the others have it.
  for (int rank = size() - 1; rank >= 0; --rank) {
    if (members_[rank] != nullptr) members_[rank]->notify(payload);
  }
}

void Job::attend(int rank, std::uint32_t id, BarrierRequest attendance) {
  if (attendance.index < 0 || attendance.index >= attendance.count || attendance.count > size()) {
    throw Error("received a malformed attendance");
  }
  Meeting& meeting = meetings_[attendance.meeting];
  meeting.count = attendance.count;
  meeting.attendees[attendance.index] = {rank, id, std::move(attendance.note), meeting.withdrawals};
  if (std::ssize(meeting.attendees) < meeting.count) return;

  // Only notes that say something are sent, so a plain barrier costs the same at any size.
  Writer notes;
  for (const auto& [index, attendee] : meeting.attendees) {
    if (!attendee.note.empty()) notes.put(index, attendee.note);
  }
  const auto payload = std::make_shared<const std::string>(notes.take());
  for (const auto& [index, attendee] : meeting.attendees) {
    if (is_present(attendee.rank)) members_[attendee.rank]->reply(attendee.id, payload);
  }
  meetings_.erase(attendance.meeting);
}

void Job::muster(int rank, std::uint32_t id, const MembershipRequest& muster) {
  if (host_lost_) woke_too_late(0, processes_[0]).raise();
  musters_.attend(rank, id, muster);
}

JobSnapshot Job::census() const {
  JobSnapshot census{number_, {}};
  for (int rank = 0; rank < size(); ++rank) {
    const auto gone = lost_[rank] ? RankStatus::Lost : RankStatus::Left;
    census.members.push_back({is_present(rank) ? RankStatus::Silent : gone, processes_[rank]});
  }
  return census;
}

void Job::cancel(int rank, std::uint32_t id) {
  for (auto& [name, meeting] : meetings_) {
    const auto tired = std::ranges::find_if(meeting.attendees, [&](const auto& entry) {
      return entry.second.rank == rank && entry.second.id == id;
    });
    if (tired == meeting.attendees.end()) continue;
    std::vector<int> absent;
    std::vector<int> gave_up;
    for (int index = 0; index < meeting.count; ++index) {
      if (meeting.attendees.contains(index)) continue;
      const auto withdrawn = meeting.withdrawn.find(index);
      const bool came =
          withdrawn != meeting.withdrawn.end() && withdrawn->second > tired->second.since;
      (came ? gave_up : absent).push_back(index);
    }
    members_[rank]->reject(id, {Failure::Timeout, name, absent.empty() ? gave_up : absent});
    meeting.withdrawn[tired->first] = ++meeting.withdrawals;
    meeting.attendees.erase(tired);
    if (meeting.attendees.empty()) meetings_.erase(std::string(name));
    return;
  }
}

void Job::remove(int rank, const net::CloseInfo& close_info) {
  members_[rank] = nullptr;
  --present_;
  lost_[rank] = !close_info.goodbye;
  if (close_info.evicted && rank_0_hosts_) {
    const Failure failure = woke_too_late(0, processes_[0]);
    if (!std::exchange(host_lost_, true)) relay(0, {Notice::Died, "", {}, failure});
    musters_.refuse_all(failure);
  } else if (!close_info.goodbye) {
    const std::string message =
        fmt::format("{} was lost: {}", describe_rank(rank, processes_[rank]), close_info.reason);
    relay(rank, {Notice::Died, "", {}, Failure{Failure::PeerLost, message, {rank}}});
  }
  rolls_.remove(rank);
  musters_.remove(rank);
}

}  // namespace rankwise::coordinator
