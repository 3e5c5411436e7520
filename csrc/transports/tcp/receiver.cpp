#include "transports/tcp/receiver.h"

#include <fmt/format.h>

#include <cstring>

#include "rankwise/error.h"

namespace rankwise::transports::tcp {

void Receiver::require_room(const Operation& receive, std::size_t size) {
  if (size <= receive.bytes.size()) return;
  throw Error(
      fmt::format("a message of {} bytes came for a receive of {}", size, receive.bytes.size()));
}

void Receiver::post(Operation& receive) {
  std::deque<Operation*>& posted = posted_[receive.channel];
  std::deque<Buffered>& unexpected = unexpected_[receive.channel];
  // It is posted first, so that it ends with the connection if its message does not fit.
  posted.push_back(&receive);
  const bool is_arriving = arriving_.bytes && header_.channel == receive.channel;
  if (unexpected.empty() && !is_arriving) return;

  const Buffered& message = unexpected.empty() ? arriving_ : unexpected.front();
  require_room(receive, message.size);
  posted.pop_back();
  const std::size_t missing = unexpected.empty() ? targets_[0].front().rest.size() : 0;
  const std::size_t present = message.size - missing;
  std::memcpy(receive.bytes.data(), message.bytes.get(), present);
  receive.add_moved(present);
  if (missing == 0) {
    unexpected.pop_front();
    return owner_.on_done(receive);
  }
  targets_[0].front().receive = &receive;
  targets_[0].front().rest = receive.bytes.subspan(present, missing);
  arriving_ = {};
}

void Receiver::begin_message(Operation& receive) {
  const std::span<std::byte> message = receive.bytes.first(header_.size);
  receive.parts_left = header_.striped != 0 ? kStreams : 1;
  for (int stream = 0; stream < receive.parts_left; ++stream) {
    targets_[stream].push_back({&receive, header_.striped != 0 ? stripe(message, stream) : message,
                                header_.encrypted != 0});
  }
}

/// Acts on a whole header. Returns false if that must wait.
bool Receiver::begin_frame() {
  const bool is_long = header_.size >= kLongBytes;
  if (header_.kind > Header::StreamsReady || header_.channel >= kChannels ||
      (header_.kind == Header::Message) != (header_.size > 0) ||
      (header_.striped != 0 && !is_long) || (always_encrypted_ && header_.encrypted == 0)) {
    throw Error("it sent a malformed header");
  }
  if (header_.kind == Header::Flush && !std::ranges::all_of(targets_, &std::deque<Target>::empty))
    return false;
  std::deque<Operation*>& posted = posted_[header_.channel];
  if (is_long && posted.empty()) return false;
  if (is_long || header_.kind != Header::Message) owner_.on_header(header_);
  if (header_.kind != Header::Message) return true;

  if (posted.empty()) {
    arriving_ = {std::make_unique_for_overwrite<std::byte[]>(header_.size), header_.size};
    targets_[0].push_back({nullptr, {arriving_.bytes.get(), header_.size}, header_.encrypted != 0});
    return true;
  }
  require_room(*posted.front(), header_.size);
  begin_message(*posted.front());
  posted.pop_front();
  return true;
}

void Receiver::finish_target(int stream) {
  Operation* const receive = targets_[stream].front().receive;
  if (receive == nullptr) unexpected_[header_.channel].push_back(std::exchange(arriving_, {}));
  targets_[stream].pop_front();
  if (receive != nullptr && --receive->parts_left == 0) owner_.on_done(*receive);
}

bool Receiver::advance(int stream) {
  for (bool moved = false;; moved = true) {
    if (expects(stream)) {
      Target& target = targets_[stream].front();
      const std::size_t size = owner_.read(stream, target.rest, target.encrypted);
      if (size == 0) return moved;
      target.rest = target.rest.subspan(size);
      if (target.receive != nullptr) target.receive->add_moved(size);
      if (target.rest.empty()) finish_target(stream);
    } else if (stream > 0) {
      return moved;
    } else if (header_bytes_ < sizeof header_) {
      const auto room = std::as_writable_bytes(std::span(&header_, 1)).subspan(header_bytes_);
      const std::size_t size = owner_.read(0, room, always_encrypted_);
      if (size == 0) return moved;
      header_bytes_ += size;
    } else {
      if (!begin_frame()) return moved;
      header_bytes_ = 0;
    }
  }
}

std::vector<Operation*> Receiver::take_unfinished() {
  std::vector<Operation*> receives;
  const auto add = [&](Operation* receive) {
    if (receive != nullptr && std::ranges::count(receives, receive) == 0)
      receives.push_back(receive);
  };
  for (std::deque<Target>& targets : targets_) {
    for (const Target& target : targets) add(target.receive);
    targets.clear();
  }
  for (std::deque<Operation*>& posted : posted_) {
    std::ranges::for_each(posted, add);
    posted.clear();
  }
  arriving_ = {};
  return receives;
}

}  // namespace rankwise::transports::tcp
