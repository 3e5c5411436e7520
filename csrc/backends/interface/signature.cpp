#include "backends/interface/signature.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace rankwise::backends {
namespace {

std::string describe_variant(std::uint64_t variant) {
  std::string text;
  if ((variant & Op::Averaged) != 0) text += ", then averaged";
  if ((variant & Op::Premultiplied) != 0) text += ", premultiplied";
  if ((variant & Op::Widened) != 0) text += ", widened from a narrower type";
  if ((variant & Op::FromComplex) != 0) text += ", of complex numbers";
  return text;
}

}  // namespace

bool Signature::merge(const Signature& other) {
  Signature alike = other;
  alike.shape = shape;
  if (alike != *this || !shapes_meet(shape, other.shape)) return false;
  if (shape == 0) shape = other.shape;
  return true;
}

bool are_compatible(std::span<const Signature> calls) {
  Signature merged = calls.front();
  return std::ranges::all_of(calls, [&](const Signature& call) { return merged.merge(call); });
}

void Signature::write(Writer& out) const {
  for (const std::uint64_t word : std::bit_cast<Words>(*this)) out.put(word);
}

Signature Signature::read(Reader& in) {
  Words words;
  for (std::uint64_t& word : words) word = in.get<std::uint64_t>();
  return std::bit_cast<Signature>(words);
}

std::string Signature::describe() const {
  if (gpu != 0 || variant != 0) {
    Signature plain = *this;
    plain.gpu = 0;
    plain.variant = 0;
    return plain.describe() + (gpu != 0 ? " on the GPU" : "") + describe_variant(variant);
  }
  if (kind == kRefused) return "a call that was refused";
  if (kind == kSetUp) return "the set-up";
  if (kind == kEmpty) return "empty()";
  if (kind == kGrow) return "grow()";
  if (kind == kSplit) return "split()";
  if (kind == kNewGroup) return fmt::format("new_group(a list with checksum {:x})", count);

  const auto call = static_cast<OpKind>(kind);
  const std::string_view name = to_string(call);
  const std::string_view reducer = to_string(static_cast<ReduceOp>(op));
  const std::string part = fmt::format("{}[{}]", dtype.name(), count);
  const std::string data = part + describe_shape(shape);
  // In these calls the shape is that of the whole input.
  const std::string divided =
      part + " per rank" + (shape != 0 ? " from an array" : "") + describe_shape(shape);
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
      return fmt::format("{}({}, {})", name, divided, reducer);
    case OpKind::AllToAll:
      return fmt::format("{}({})", name, divided);
    case OpKind::AllGatherV:
    case OpKind::AllToAllV:
      if (shape == 0) return fmt::format("{}(rows of {})", name, part);
      return fmt::format("{}(rows of {}{})", name, dtype.name(), describe_shape(shape, 1));
    case OpKind::GatherV:
    case OpKind::ScatterV:
      return fmt::format("{}(rows of {}, {}={})", name,
                         shape == 0 ? part : dtype.name() + describe_shape(shape, 1),
                         call == OpKind::GatherV ? "dst" : "src", peer);
    case OpKind::Scan:
      return fmt::format("{}({}, {})", name, data, reducer);
    case OpKind::ExclusiveScan:
      return fmt::format("{}({}, {}, exclusive)", name, data, reducer);
    case OpKind::AllReduceTree:
      return fmt::format("{}(a tree, {})", name, reducer);
    case OpKind::BroadcastTree:
      return fmt::format("{}(a tree, src={})", name, peer);
    case OpKind::LabelledScatterV:
    case OpKind::BroadcastObject:
    case OpKind::ScatterObject:
      return fmt::format("{}(src={})", name, peer);
    case OpKind::LabelledScatter:
      if (shape == 0) return fmt::format("{}(src={})", name, peer);
      return fmt::format("{}(parts{}, src={})", name, describe_shape(shape), peer);
    case OpKind::GatherObject:
      return fmt::format("{}(dst={})", name, peer);
    default:
      return fmt::format("{}()", name);
  }
}

}  // namespace rankwise::backends
