#pragma once

#include <map>
#include <string>
#include <vector>

#include "net/server.h"
#include "store/messages.h"

namespace rankwise::store {

/// The server's side of a group that has formed, with all that are split from it: it passes on
/// notices, announces deaths and holds meetings. It stores no keys, so a job leaves none behind.
class Job {
 public:
  Job(net::Loop& loop, std::vector<net::Peer*> members);

  int size() const { return static_cast<int>(members_.size()); }
  int present() const { return present_; }
  bool is_present(int rank) const { return rank < size() && members_[rank] != nullptr; }
  const Process& process(int rank) const { return processes_.at(rank); }

  void relay(int rank, Notice notice);
  void attend(int rank, std::uint32_t id, Attendance attendance);
  /// Asks all ranks what they are doing in the group. Those who ask meanwhile share the answers.
  void call_roll(int rank, std::uint32_t id, const std::string& group);
  /// Answers a meeting that the rank gave up on with the indexes of those who had not come.
  void cancel(int rank, std::uint32_t id);
  void remove(int rank, const net::Ending& ending);

 private:
  struct Attendee {
    int rank;
    std::uint32_t id;
    std::string note;
  };
  struct Meeting {
    int count = 0;
    std::map<int, Attendee> attendees;  ///< By index.
  };

  struct Roll {
    std::vector<std::pair<int, std::uint32_t>> askers;
    std::map<int, std::string> answers;
    std::optional<net::Timer> patience;
  };

  void announce(Notice notice);
  void flush();
  void take_answer(int rank, Notice answer);
  void close_roll(const std::string& group);

  net::Loop& loop_;
  std::vector<net::Peer*> members_;  ///< Null once gone.
  std::vector<Process> processes_;
  int present_;
  std::map<std::string, Meeting> meetings_;
  std::map<std::string, Roll> rolls_;
  /// Notices wait a moment and leave together. Otherwise n ranks finishing would cost n² messages.
  std::vector<Notice> outbox_;
  net::Timer flush_timer_;
};

}  // namespace rankwise::store
