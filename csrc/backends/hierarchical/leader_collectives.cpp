#include "backends/hierarchical/leader_collectives.h"

namespace rankwise::backends::hierarchical {

using enum OpKind;

void LeaderCollectives::run(const Collective& call) {
  if (call.kind == Broadcast) return broadcast(call);
  if (call.kind == AllGather) return all_gather(call);
  if (call.kind == ReduceScatter) return reduce_scatter(call);
  call.arithmetic.loses_bits() ? reduce_widened(call) : reduce(call);
}

void LeaderCollectives::pass(const Signature& call, int from, int to, ConstBytes source,
                             Bytes target, std::size_t bytes) {
  const int me = layout_.index_of(layout_.rank());
  if (me != from) source = {};
  receives_.assign(layout_.local_ranks().size(), {});
  receives_[from] = target;
  stages_.intra_host({Gather, call, to, bytes, nullptr, nullptr, &source, receives_.data()});
}

void LeaderCollectives::broadcast(const Collective& call) {
  const bool is_root = layout_.rank() == call.root;
  const bool root_is_here = layout_.is_local(call.root);
  const int root_index = layout_.index_of(call.root);
  const bool handed_up = root_is_here && root_index != 0;
  const std::size_t size = call.bytes;
  const ConstBytes input = is_root ? call.to(0) : ConstBytes{};
  Bytes output = call.from(call.root);
  const Bytes staging =
      handed_up && layout_.is_leader() ? Bytes{staging_.reserve(size), size} : Bytes{};
  pass(call.signature, handed_up ? root_index : 0, 0, handed_up ? input : ConstBytes{}, staging,
       handed_up ? size : 0);
  stages_.inter_host({Broadcast, call.signature, layout_.host_of(call.root), size,
                      is_root ? input.data() : staging.data(), output.data()});
  const ConstBytes result = output;
  if (is_root && input.data() == output.data()) output = {};  // It may be read-only.
  stages_.intra_host({Broadcast, call.signature, 0, size, nullptr, nullptr, &result, &output});
}

/// The staging buffer holds the parts host by host, without gaps.
void LeaderCollectives::all_gather(const Collective& call) {
  const std::size_t size = call.bytes;
  std::byte* const staging = staging_.reserve(size * layout_.size());
  std::byte* end = staging;
  std::size_t longest = 0;
  std::vector<Bytes>& blocks = receives_;
  blocks.clear();
  places_.resize(layout_.size());
  for (int host = 0; host < layout_.hosts(); ++host) {
    std::byte* const start = end;
    for (const int rank : layout_.members(host)) {
      places_[rank] = {end, call.from(rank).size()};
      end += places_[rank].size();
    }
    longest = std::max(longest, blocks.emplace_back(start, end).size());
  }
  for (const int rank : layout_.local_ranks()) blocks.push_back(places_[rank]);

  const ConstBytes mine = call.to(0);
  stages_.intra_host(
      {Gather, call.signature, 0, size, nullptr, nullptr, &mine, &blocks[layout_.hosts()]});
  const ConstBytes ours = blocks[layout_.host()];
  stages_.inter_host(
      {AllGather, call.signature, 0, longest, nullptr, nullptr, &ours, blocks.data()});

  stages_.intra_host(
      {Broadcast, call.signature, 0, static_cast<std::size_t>(end - staging), staging, staging});
  for (int rank = 0; rank < layout_.size(); ++rank) {
    kernels::copy(call.from(rank).data(), places_[rank].data(), places_[rank].size());
  }
}

/// A host's partial result of 16-bit floats stays in float32, so that it is rounded only once.
void LeaderCollectives::reduce_widened(const Collective& call) {
  const std::size_t count = call.bytes / 2;
  std::byte* const wide = wide_.reserve(2 * call.bytes);
  kernels::widen(call.arithmetic.dtype, call.input, wide, count);
  reduce({call.kind, call.signature, call.root, 2 * call.bytes, wide, wide, nullptr, nullptr,
          call.arithmetic.widened()});
  if (!call.is_receiver(layout_.rank())) return;
  kernels::narrow(call.arithmetic.dtype, wide, call.output, count);
}

void LeaderCollectives::reduce(const Collective& call) {
  const std::size_t size = call.bytes;
  const bool alone = layout_.local_ranks().size() == 1;
  std::byte* const staging = layout_.is_leader() && !alone ? staging_.reserve(size) : nullptr;
  if (!alone) {
    stages_.intra_host({Reduce, call.signature, 0, size, call.input, staging, nullptr, nullptr,
                        call.arithmetic.partial()});
  }
  const bool keeps = call.is_receiver(layout_.rank());
  stages_.inter_host({call.kind, call.signature, layout_.host_of(call.root), size,
                      alone ? call.input : staging, keeps ? call.output : staging, nullptr, nullptr,
                      call.arithmetic});
  if (call.kind == AllReduce) {
    return stages_.intra_host({Broadcast, call.signature, 0, size, call.output, call.output});
  }
  const int root_index = layout_.index_of(call.root);
  if (!layout_.is_local(call.root) || root_index == 0) return pass(call.signature, 0, 0, {}, {}, 0);
  pass(call.signature, 0, root_index, {staging, staging != nullptr ? size : 0},
       {call.output, keeps ? size : 0}, size);
}

/// Every rank lays its parts out host by host, so that a host's share is one block.
void LeaderCollectives::reduce_scatter(const Collective& call) {
  const std::size_t size = call.bytes;
  const DType dtype = call.arithmetic.dtype;
  const bool widens = call.arithmetic.loses_bits();
  const Arithmetic arithmetic = call.arithmetic.widened();
  const std::size_t each = widens ? 2 * size : size;
  std::byte* const staging = staging_.reserve(each * layout_.size());
  std::byte* end = staging;
  std::byte* ours = nullptr;
  std::size_t longest = 0;
  sends_.clear();
  for (int host = 0; host < layout_.hosts(); ++host) {
    if (host == layout_.host()) ours = end;
    longest =
        std::max(longest, sends_.emplace_back(end, each * layout_.members(host).size()).size());
    for (const int rank : layout_.members(host)) {
      const std::byte* part = call.to(rank).data();
      widens ? kernels::widen(dtype, part, end, size / 2) : kernels::copy(end, part, size);
      end += each;
    }
  }
  stages_.intra_host({Reduce, call.signature, 0, each * layout_.size(), staging, staging, nullptr,
                      nullptr, arithmetic.partial()});
  stages_.inter_host({ReduceScatter, call.signature, 0, longest, nullptr, ours, sends_.data(),
                      nullptr, arithmetic});
  std::byte* const result = widens ? wide_.reserve(each) : call.output;
  stages_.intra_host({Scatter, call.signature, 0, each, ours, result});
  if (widens) kernels::narrow(dtype, result, call.output, size / 2);
}

}  // namespace rankwise::backends::hierarchical
