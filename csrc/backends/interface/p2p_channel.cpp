#include "backends/interface/p2p_channel.h"

#include <fmt/format.h>

namespace rankwise::backends {

std::string describe(bool sends, const Envelope& envelope, int peer) {
  const std::string address =
      fmt::format("{}={}, tag={}", sends ? "dst" : "src",
                  peer == kAnySource ? "any" : std::to_string(peer), envelope.tag);
  const char* const name = sends ? "send" : "recv";
  if (envelope.object) return fmt::format("{}_object({})", name, address);
  if (envelope.count == Envelope::kProbe) return fmt::format("probe({})", address);
  if (envelope.count == Envelope::kAnyCount) {
    return fmt::format("recv_v({}, {})", envelope.dtype.name(), address);
  }
  return fmt::format("{}({}[{}]{}, {}){}", name, envelope.dtype.name(), envelope.count,
                     describe_shape(envelope.shape), address, envelope.gpu ? " on the GPU" : "");
}

}  // namespace rankwise::backends
