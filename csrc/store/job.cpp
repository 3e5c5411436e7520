#include "store/job.h"

#include <fmt/core.h>

#include <algorithm>

namespace rankwise::store {

Job::Job(net::Loop& loop, std::vector<net::Peer*> members)
    : loop_(loop),
      members_(std::move(members)),
      present_(size()),
      flush_timer_(loop, [this] { flush(); }) {
  for (const net::Peer* member : members_) processes_.push_back(member->process());
}

void Job::relay(int rank, Notice notice) {
  if (notice.kind == Notice::Answer) return take_answer(rank, std::move(notice));
  const std::vector<int> receivers = std::exchange(notice.ranks, {rank});
  if (notice.kind != Notice::Letter) return announce(std::move(notice));
  if (receivers.front() < 0 || !is_present(receivers.front())) return;
  members_[receivers.front()]->notify(
      std::make_shared<const std::string>(encode(std::vector{std::move(notice)})));
}

void Job::announce(Notice notice) {
  const auto plain_departure = [](const Notice& n) { return n.kind == Notice::Left && !n.failure; };
  if (plain_departure(notice) && !outbox_.empty() && plain_departure(outbox_.back()) &&
      outbox_.back().group == notice.group) {
    outbox_.back().ranks.push_back(notice.ranks.front());
    return;
  }
  outbox_.push_back(std::move(notice));
  if (outbox_.back().kind != Notice::Left) return flush();
  // A flush costs a write per member, so large jobs take longer between them.
  if (!flush_timer_.running()) flush_timer_.start(Seconds{20e-6 * present_});
}

void Job::flush() {
  if (outbox_.empty()) return;
  const auto payload = std::make_shared<const std::string>(encode(std::exchange(outbox_, {})));
  for (net::Peer* member : members_) {
    if (member != nullptr) member->notify(payload);
  }
}

void Job::attend(int rank, std::uint32_t id, Attendance attendance) {
  if (attendance.index < 0 || attendance.index >= attendance.count || attendance.count > size()) {
    throw Error("received a malformed attendance");
  }
  Meeting& meeting = meetings_[attendance.meeting];
  meeting.count = attendance.count;
  meeting.attendees[attendance.index] = {rank, id, std::move(attendance.note)};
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

void Job::call_roll(int rank, std::uint32_t id, const std::string& group) {
  Roll& roll = rolls_[group];
  roll.askers.emplace_back(rank, id);
  if (roll.patience) return;
  roll.patience.emplace(loop_, [this, group] { close_roll(std::string(group)); });
  roll.patience->start(kRollCallTime);
  announce({Notice::RollCall, group, {}});
}

void Job::take_answer(int rank, Notice answer) {
  const auto roll = rolls_.find(answer.group);
  if (roll == rolls_.end()) return;
  roll->second.answers[rank] = std::move(answer.text);
  if (std::ssize(roll->second.answers) >= present_) close_roll(answer.group);
}

void Job::close_roll(const std::string& group) {
  const auto roll = rolls_.extract(group);
  Writer answers;
  for (const auto& [rank, text] : roll.mapped().answers) {
    if (!text.empty()) answers.put(rank, text);
  }
  const auto payload = std::make_shared<const std::string>(answers.take());
  for (const auto& [rank, id] : roll.mapped().askers) {
    if (is_present(rank)) members_[rank]->reply(id, payload);
  }
}

void Job::cancel(int rank, std::uint32_t id) {
  for (const auto& [name, meeting] : meetings_) {
    if (std::ranges::none_of(meeting.attendees, [&](const auto& entry) {
          return entry.second.rank == rank && entry.second.id == id;
        })) {
      continue;
    }
    Failure failure{Failure::Timeout, name};
    for (int index = 0; index < meeting.count; ++index) {
      if (!meeting.attendees.contains(index)) failure.ranks.push_back(index);
    }
    members_[rank]->reject(id, failure);
  }
}

void Job::remove(int rank, const net::Ending& ending) {
  members_[rank] = nullptr;
  --present_;
  if (ending.goodbye) return;
  const std::string message =
      fmt::format("{} was lost: {}", describe_rank(rank, processes_[rank]), ending.reason);
  relay(rank, {Notice::Died, "", {}, Failure{Failure::PeerLost, message, {rank}}});
}

}  // namespace rankwise::store
