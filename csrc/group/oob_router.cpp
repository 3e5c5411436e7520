#include "group/oob_router.h"

#include <utility>

namespace rankwise::group {

void OobRouter::write(int rank, const std::string& topic, std::string_view text) {
  post_(rank, encode(topic, text));
}

void OobRouter::deliver(int sender, std::string_view letter) {
  rankwise::Reader in(letter);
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
