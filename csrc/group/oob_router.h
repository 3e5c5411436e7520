#pragma once

#include "backends/interface/backend.h"
#include "group/group_client.h"

namespace rankwise::group {

/// Sends a group's out-of-band messages through the coordinator, and hands each one that arrives to
/// the reader of its topic. It keeps those that arrive before their reader.
class OobRouter final : public backends::OobChannel {
 public:
  explicit OobRouter(const GroupClient& client) : client_(client) {}

  void write(int rank, const std::string& topic, std::string_view text) override;
  void listen(const std::string& topic, Reader reader) override;
  void on_message(const coordinator::Event& event);

 private:
  struct Topic {
    Reader reader;
    std::vector<std::pair<int, std::string>> unread;
  };

  const GroupClient& client_;
  std::mutex mutex_;
  std::map<std::string, Topic> topics_;
};

}  // namespace rankwise::group
