#include "net/frame.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "rankwise/error.h"

namespace rankwise::net {

std::optional<Frame> FrameDecoder::feed(std::string_view& bytes) {
  const std::size_t for_header = std::min(bytes.size(), sizeof header_ - header_bytes_);
  std::copy_n(bytes.data(), for_header, reinterpret_cast<char*>(&header_) + header_bytes_);
  header_bytes_ += for_header;
  bytes.remove_prefix(for_header);
  if (header_bytes_ < sizeof header_) return std::nullopt;

  if (header_.size > limit_ || header_.kind < FrameKind::Hello || header_.kind > FrameKind::Part) {
    throw Error("it does not speak the rankwise protocol");
  }
  if (header_.kind == FrameKind::Part) {
    if (block_.data() == nullptr) block_ = detail::Block(header_.size);
    const std::size_t count = std::min(bytes.size(), room().size());
    if (bytes.data() != room().data()) std::copy_n(bytes.data(), count, room().data());
    bytes.remove_prefix(count);
    filled_ += count;
    if (filled_ < header_.size) return std::nullopt;
    header_bytes_ = filled_ = 0;
    return Frame{header_.kind, header_.id, {}, std::move(block_)};
  }
  const std::size_t for_payload = std::min(bytes.size(), header_.size - payload_.size());
  payload_.append(bytes.substr(0, for_payload));
  bytes.remove_prefix(for_payload);
  if (payload_.size() < header_.size) return std::nullopt;

  header_bytes_ = 0;
  return Frame{header_.kind, header_.id, std::exchange(payload_, {})};
}

}  // namespace rankwise::net
