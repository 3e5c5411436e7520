#include "group/p2p/transfer.h"

#include <fmt/core.h>

namespace rankwise::group {

std::string describe(bool sends, const backends::Envelope& envelope, int peer) {
  const std::string data = fmt::format("{}[{}]{}, ", envelope.dtype.name(), envelope.count,
                                       backends::describe_shape(envelope.shape));
  return fmt::format("{}{}({}{}={}, tag={}){}", sends ? "send" : "recv",
                     envelope.object ? "_object" : "", envelope.object ? "" : data,
                     sends ? "dst" : "src", peer == kAnySource ? "any" : std::to_string(peer),
                     envelope.tag, envelope.gpu ? " on the GPU" : "");
}

}  // namespace rankwise::group
