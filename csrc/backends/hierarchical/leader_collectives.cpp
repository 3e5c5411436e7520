#include "backends/hierarchical/leader_collectives.h"

namespace rankwise::backends::hierarchical {
namespace {

using enum OpKind;

constexpr std::size_t kChunkBytes = std::size_t{8} << 20;

/// From this size, a step for each rank's part costs less than unpacking them from one.
constexpr std::size_t kMinDirectBytes = std::size_t{64} << 10;

/// Calls `body(at, size)` for each chunk, and once if there are no bytes.
template <class Body>
void in_chunks(std::size_t bytes, std::size_t chunk, Body body) {
  std::size_t at = 0;
  do {
    const std::size_t size = std::min(chunk, bytes - at);
    body(at, size);
    at += size;
  } while (at < bytes);
}

/// How much of each rank's part goes into a chunk.
std::size_t chunk_per_rank(const HostLayout& layout) {
  return std::max(kChunkBytes / layout.size() / kernels::kCacheLine, std::size_t{1}) *
         kernels::kCacheLine;
}

/// A host's partial result of 16-bit floats stays in float32, so that they are rounded only once.
Arithmetic widened(Arithmetic arithmetic) {
  if (arithmetic.loses_bits()) arithmetic.dtype = DType::Float32;
  return arithmetic;
}

}  // namespace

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
  in_chunks(call.bytes, kChunkBytes, [&](std::size_t at, std::size_t size) {
    const ConstBytes input = is_root ? window(call.to(0), at, size) : ConstBytes{};
    Bytes output = window(call.from(call.root), at, size);
    const Bytes stage = handed_up && layout_.is_leader() ? Bytes{stage_.hold(size), size} : Bytes{};
    pass(call.signature, handed_up ? root_index : 0, 0, handed_up ? input : ConstBytes{}, stage,
         handed_up ? size : 0);
    stages_.inter_host({Broadcast, call.signature, layout_.host_of(call.root), size,
                        is_root ? input.data() : stage.data(), output.data()});
    const ConstBytes result = output;
    if (is_root && input.data() == output.data()) output = {};  // It may be read-only.
    stages_.intra_host({Broadcast, call.signature, 0, size, nullptr, nullptr, &result, &output});
  });
}

void LeaderCollectives::all_gather(const Collective& call) {
  in_chunks(call.bytes, chunk_per_rank(layout_),
            [&](std::size_t at, std::size_t size) { gather_chunk(call, at, size); });
}

/// The stage has the parts host by host, without gaps.
void LeaderCollectives::gather_chunk(const Collective& call, std::size_t at, std::size_t size) {
  const auto output = [&](int rank) { return window(call.from(rank), at, size); };
  const bool direct = size >= kMinDirectBytes;
  std::byte* const stage = stage_.hold(size * layout_.size());
  std::byte* end = stage;
  std::size_t longest = 0;
  std::vector<Bytes>& blocks = receives_;
  blocks.clear();
  places_.resize(layout_.size());
  for (int host = 0; host < layout_.hosts(); ++host) {
    std::byte* const start = end;
    for (const int rank : layout_.members(host)) {
      places_[rank] = {end, output(rank).size()};
      end += places_[rank].size();
    }
    longest = std::max(longest, blocks.emplace_back(start, end).size());
  }
  for (const int rank : layout_.local_ranks()) blocks.push_back(places_[rank]);

  const ConstBytes mine = window(call.to(0), at, size);
  stages_.intra_host(
      {Gather, call.signature, 0, size, nullptr, nullptr, &mine, &blocks[layout_.hosts()]});
  const ConstBytes ours = blocks[layout_.host()];
  stages_.inter_host(
      {AllGather, call.signature, 0, longest, nullptr, nullptr, &ours, blocks.data()});

  if (!direct) {
    stages_.intra_host(
        {Broadcast, call.signature, 0, static_cast<std::size_t>(end - stage), stage, stage});
  }
  for (int rank = 0; rank < layout_.size(); ++rank) {
    const Bytes to = output(rank);
    if (direct) {
      stages_.intra_host(
          {Broadcast, call.signature, 0, to.size(), places_[rank].data(), to.data()});
    } else {
      kernels::copy(to.data(), places_[rank].data(), to.size());
    }
  }
}

void LeaderCollectives::reduce(const Collective& call) {
  const bool receives = call.is_receiver(layout_.rank());
  const bool widens = call.arithmetic.loses_bits();
  in_chunks(call.bytes, kChunkBytes, [&](std::size_t at, std::size_t size) {
    Collective chunk{call.kind, call.signature,  call.root,
                     size,      call.input + at, receives ? call.output + at : nullptr,
                     nullptr,   nullptr,         widened(call.arithmetic)};
    if (!widens) return reduce_chunk(chunk);
    std::byte* const wide = wide_.hold(2 * size);
    kernels::widen(call.arithmetic.dtype, chunk.input, wide, size / 2);
    chunk.bytes = 2 * size;
    chunk.input = chunk.output = wide;
    reduce_chunk(chunk);
    if (receives) kernels::narrow(call.arithmetic.dtype, wide, call.output + at, size / 2);
  });
}

void LeaderCollectives::reduce_chunk(const Collective& call) {
  const std::size_t size = call.bytes;
  const bool alone = layout_.local_ranks().size() == 1;
  std::byte* const stage = layout_.is_leader() && !alone ? stage_.hold(size) : nullptr;
  if (!alone) {
    stages_.intra_host({Reduce, call.signature, 0, size, call.input, stage, nullptr, nullptr,
                        call.arithmetic.partial()});
  }
  const bool keeps = call.is_receiver(layout_.rank());
  stages_.inter_host({call.kind, call.signature, layout_.host_of(call.root), size,
                      alone ? call.input : stage, keeps ? call.output : stage, nullptr, nullptr,
                      call.arithmetic});
  if (call.kind == AllReduce) {
    return stages_.intra_host({Broadcast, call.signature, 0, size, call.output, call.output});
  }
  const int root_index = layout_.index_of(call.root);
  if (!layout_.is_local(call.root) || root_index == 0) return pass(call.signature, 0, 0, {}, {}, 0);
  pass(call.signature, 0, root_index, {stage, stage != nullptr ? size : 0},
       {call.output, keeps ? size : 0}, size);
}

void LeaderCollectives::reduce_scatter(const Collective& call) {
  in_chunks(call.bytes, chunk_per_rank(layout_),
            [&](std::size_t at, std::size_t size) { scatter_chunk(call, at, size); });
}

/// Every rank lays its parts out host by host, so that a host's share is one block.
void LeaderCollectives::scatter_chunk(const Collective& call, std::size_t at, std::size_t size) {
  const DType dtype = call.arithmetic.dtype;
  const bool widens = call.arithmetic.loses_bits();
  const Arithmetic arithmetic = widened(call.arithmetic);
  const std::size_t each = widens ? 2 * size : size;
  std::byte* const stage = stage_.hold(each * layout_.size());
  std::byte* end = stage;
  std::byte* ours = nullptr;
  std::size_t longest = 0;
  sends_.clear();
  for (int host = 0; host < layout_.hosts(); ++host) {
    if (host == layout_.host()) ours = end;
    longest =
        std::max(longest, sends_.emplace_back(end, each * layout_.members(host).size()).size());
    for (const int rank : layout_.members(host)) {
      const std::byte* part = call.to(rank).data() + at;
      widens ? kernels::widen(dtype, part, end, size / 2) : kernels::copy(end, part, size);
      end += each;
    }
  }
  stages_.intra_host({Reduce, call.signature, 0, each * layout_.size(), stage, stage, nullptr,
                      nullptr, arithmetic.partial()});
  stages_.inter_host({ReduceScatter, call.signature, 0, longest, nullptr, ours, sends_.data(),
                      nullptr, arithmetic});
  std::byte* const result = widens ? wide_.hold(each) : call.output + at;
  stages_.intra_host({Scatter, call.signature, 0, each, ours, result});
  if (widens) kernels::narrow(dtype, result, call.output + at, size / 2);
}

}  // namespace rankwise::backends::hierarchical
