#include "backends/interface/p2p_channel.h"

#include <fmt/format.h>

namespace rankwise::backends {

std::string describe(bool sends, const Envelope& envelope, int peer) {
  const std::string data = fmt::format("{}[{}]{}, ", envelope.dtype.name(), envelope.count,
                                       describe_shape(envelope.shape));
  return fmt::format("{}{}({}{}={}, tag={}){}", sends ? "send" : "recv",
                     envelope.object ? "_object" : "", envelope.object ? "" : data,
                     sends ? "dst" : "src", peer == kAnySource ? "any" : std::to_string(peer),
                     envelope.tag, envelope.gpu ? " on the GPU" : "");
}

}  // namespace rankwise::backends
