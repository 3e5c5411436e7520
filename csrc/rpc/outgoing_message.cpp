#include "rpc/outgoing_message.h"

namespace rankwise::rpc {
namespace {

/// Up to here a copy costs less than waiting for the loop's thread.
constexpr std::size_t kMostCopied = std::size_t{64} << 10;

}  // namespace

std::size_t bytes_in(const detail::Message& message) {
  std::size_t bytes = 0;
  for (const std::string_view part : message.parts) bytes += part.size();
  return bytes;
}

OutgoingMessage::OutgoingMessage(const MessageHeader& header, detail::Message message)
    : bytes_(encode(header)) {
  headers_.reserve(message.parts.size() + 1);
  const auto add = [this](net::FrameKind kind, std::string_view payload) {
    headers_.push_back({payload.size(), kind});
    pieces.emplace_back(reinterpret_cast<const char*>(&headers_.back()), sizeof headers_.back());
    pieces.push_back(payload);
  };
  for (const std::string_view part : message.parts) add(net::FrameKind::Part, part);
  add(net::FrameKind::Notification, bytes_);

  if (bytes_in(message) > kMostCopied) {
    owner_ = std::move(message.owner);
    released_.emplace();
    return;
  }
  std::string whole;
  for (const std::string_view piece : pieces) whole += piece;
  bytes_ = std::move(whole);
  pieces = {bytes_};
}

void OutgoingMessage::abandon() {
  if (!released_) return;
  // In place, because the connection has the address. The kind is the envelope's first field.
  const std::string kind = encode(MessageHeader::AbandonedCall);
  kind.copy(bytes_.data(), kind.size());
}

OutgoingMessage::~OutgoingMessage() {
  owner_.reset();
  if (released_) released_->set_value();
}

}  // namespace rankwise::rpc
