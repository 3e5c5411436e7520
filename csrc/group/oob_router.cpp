#include "group/oob_router.h"

#include <utility>

namespace rankwise::group {

void OobRouter::write(int rank, const std::string& topic, std::string_view text) {
  const Identity& group = client_.identity();
  if (const auto coordinator = client_.coordinator()) {
    coordinator->send_to(group.global_ranks[rank], group.id, encode(topic, text));
  }
}

void OobRouter::on_message(const coordinator::Event& event) {
  const int sender = client_.rank_of(event.ranks.front()).value_or(-1);
  if (sender < 0) return;
  rankwise::Reader in(event.text);
  const std::lock_guard lock(mutex_);
  Topic& topic = topics_[in.get<std::string>()];
  if (topic.reader) return topic.reader(sender, in.get<std::string>());
  topic.unread.emplace_back(sender, in.get<std::string>());
}

void OobRouter::listen(const std::string& topic, Reader reader) {
  const std::lock_guard lock(mutex_);
  Topic& entry = topics_[topic];
  entry.reader = std::move(reader);
  if (!entry.reader) return;
  for (auto& [sender, text] : std::exchange(entry.unread, {})) {
    entry.reader(sender, std::move(text));
  }
}

}  // namespace rankwise::group
