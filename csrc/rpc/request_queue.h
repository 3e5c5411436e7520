#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "rankwise/detail/node.h"

namespace rankwise::rpc {

/// The requests that wait for a thread.
///
/// Each depth of nesting has its own allowance of running requests. A handler only waits for deeper
/// calls, and those never wait for its place, so nested calls cannot starve.
class RequestQueue {
 public:
  explicit RequestQueue(int most_running) : most_running_(most_running) {}

  void add(detail::IncomingCall request);
  /// As Node::take.
  std::optional<detail::IncomingCall> take();
  void answered(int depth);
  void close();

 private:
  struct Level {
    std::deque<detail::IncomingCall> waiting;
    int running = 0;
  };

  /// Returns the deepest level that has a request and room for it, or null.
  Level* ready();

  const int most_running_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Level, std::greater<>> stages_;
  int takers_ = 0;
  bool closed_ = false;
};

}  // namespace rankwise::rpc
