#include "backends/interface/signature.h"

#include <fmt/core.h>

#include <array>
#include <bit>

namespace rankwise::backends {

using Words = std::array<std::uint64_t, 3>;

void Signature::write(Writer& out) const {
  for (const std::uint64_t word : std::bit_cast<Words>(*this)) out.put(word);
}

Signature Signature::read(Reader& in) {
  Words words;
  for (std::uint64_t& word : words) word = in.get<std::uint64_t>();
  return std::bit_cast<Signature>(words);
}

std::string Signature::describe() const {
  if (gpu != 0) {
    Signature plain = *this;
    plain.gpu = 0;
    return plain.describe() + " on the GPU";
  }
  if (kind == kSetUp) return "the set-up";
  if (kind == kSplit) return "split()";
  if (kind == kNewGroup) return fmt::format("new_group(a list with checksum {:x})", count);

  const auto call = static_cast<OpKind>(kind);
  const std::string_view name = to_string(call);
  const std::string_view reducer = to_string(static_cast<ReduceOp>(op));
  const std::string data = fmt::format("{}[{}]", dtype.name(), count);
  const int peer = static_cast<int>(root);
  switch (call) {
    case OpKind::Broadcast:
      return fmt::format("{}({}, src={})", name, data, peer);
    case OpKind::AllReduce:
      return fmt::format("{}({}, {})", name, data, reducer);
    case OpKind::Reduce:
      return fmt::format("{}({}, {}, dst={})", name, data, reducer, peer);
    case OpKind::AllGather:
      return fmt::format("{}({})", name, data);
    case OpKind::Gather:
      return fmt::format("{}({}, dst={})", name, data, peer);
    case OpKind::Scatter:
      return fmt::format("{}({} per rank, src={})", name, data, peer);
    case OpKind::ReduceScatter:
      return fmt::format("{}({} per rank, {})", name, data, reducer);
    case OpKind::AllToAll:
      return fmt::format("{}({} per rank)", name, data);
    case OpKind::AllGatherV:
    case OpKind::AllToAllV:
      return fmt::format("{}(rows of {})", name, data);
    case OpKind::BroadcastObject:
    case OpKind::ScatterObject:
    case OpKind::LabelledScatter:
      return fmt::format("{}(src={})", name, peer);
    case OpKind::GatherObject:
      return fmt::format("{}(dst={})", name, peer);
    default:
      return fmt::format("{}()", name);
  }
}

}  // namespace rankwise::backends
