#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "backends/interface/backend.h"

namespace rankwise::group {

/// Sorts a group's letters by topic, and keeps those that come before their reader.
class OobRouter final : public backends::OobChannel {
 public:
  using Post = std::function<void(int rank, std::string letter)>;

  explicit OobRouter(Post post) : post_(std::move(post)) {}

  /// Takes what another rank's OobRouter has posted.
  void deliver(int sender, std::string_view letter);

  void write(int rank, const std::string& topic, std::string_view text) override;
  void listen(const std::string& topic, Reader reader) override;

 private:
  struct Topic {
    Reader reader;
    std::vector<std::pair<int, std::string>> unread;
  };

  Post post_;
  std::mutex mutex_;
  std::map<std::string, Topic> topics_;
};

}  // namespace rankwise::group
