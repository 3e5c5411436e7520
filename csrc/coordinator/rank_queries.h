#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "net/server.h"
#include "diagnostics/status_codec.h"

namespace rankwise::coordinator {

/// Puts a question to all of a job's ranks, on the server. Those who ask for one group's Progress,
/// or for the Waits, meanwhile share the answers.
class Rolls {
 public:
  /// `members` has null for a rank that is gone.
  Rolls(net::Loop& loop, const std::vector<net::Peer*>& members) : loop_(loop), members_(members) {}

  void ask(net::Peer& asker, std::uint32_t id, Query query, const std::string& group);
  void take_answer(int rank, int roll, std::string_view answer);
  void remove(int rank);
  void forget(net::Peer& asker);

 private:
  struct Roll {
    Query query{};
    std::string group;
    std::vector<std::pair<net::Peer*, std::uint32_t>> askers;
    std::set<int> awaited;
    Writer answers;
    std::optional<net::Timer> patience;
  };

  void close(int roll);

  net::Loop& loop_;
  const std::vector<net::Peer*>& members_;
  std::map<int, Roll> rolls_;
  std::uint32_t opened_ = 0;
};

}  // namespace rankwise::coordinator
