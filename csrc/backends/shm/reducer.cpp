#include "backends/shm/reducer.h"

#include <algorithm>

#include "backends/shm/copy_collectives.h"

namespace rankwise::backends::shm {
namespace {

/// Whether saving a step is worth more than sharing the work.
bool is_small(std::size_t bytes, int ranks) {
  constexpr std::size_t kMostRead = std::size_t{16} << 10;
  return bytes <= kLine || (bytes <= kMostRead && bytes * (ranks - 1) <= kMostRead);
}

/// Streaming pays only if the output's lines have not just been read as the input.
kernels::WriteMode write_mode_of(const Collective& call, const std::byte* input, int ranks) {
  if (call.output == input) return kernels::WriteMode::Cached;
  return kernels::write_mode_for(call.input_bytes(ranks) + call.bytes, ranks);
}

}  // namespace

template <class Source>
void Reducer::combine(const Collective& call, Source source, const std::byte* mine,
                      std::size_t size, std::byte* out, std::byte* copy,
                      kernels::WriteMode copy_mode) {
  const int ranks = steps_.size();
  for (int rank = 0; rank < ranks; ++rank) {
    sources_[rank] = rank == steps_.rank() ? mine : source(rank);
  }
  call.arithmetic.apply(sources_, {out, size}, copy, copy_mode);
}

void Reducer::reduce(const Collective& call) {
  if (is_small(call.bytes, steps_.size())) return reduce_whole(call);
  constexpr std::size_t kChunkBytes = StepBarrier::kBufferBytes;
  for (std::size_t at = 0; at < call.bytes; at += kChunkBytes) {
    reduce_sliced(call, at, std::min(kChunkBytes, call.bytes - at));
  }
}

/// All publish everything, and each receiver reduces everything.
void Reducer::reduce_whole(const Collective& call) {
  const Slots slots = steps_.claim(call.bytes);
  kernels::copy_and_demote(slots.of(steps_.rank()), call.input, call.bytes);
  steps_.step(call.signature);
  if (!call.is_receiver(steps_.rank())) return;
  const auto source = [&](int rank) { return slots.of(rank); };
  combine(call, source, call.input, call.bytes, call.output);
}

/// Each rank owns a slice of the chunk. It publishes the slices that others own, and reduces its
/// own straight from the caller's buffer. The result goes over the next rank's copy of that slice:
/// those lines were just read, so they are already in this core's cache.
void Reducer::reduce_sliced(const Collective& call, std::size_t at, std::size_t size) {
  const int me = steps_.rank();
  const int ranks = steps_.size();
  const std::size_t slice = ((size - 1) / ranks / kLine + 1) * kLine;
  const auto start = [&](int rank) { return std::min(rank * slice, size); };
  const Slots slots = steps_.claim_buffer();
  const auto result = [&](int rank) {
    return slots.of(rank + 1 < ranks ? rank + 1 : 0) + start(rank);
  };

  const std::byte* input = call.input + at;
  const std::size_t first = start(me);
  const std::size_t last = start(me + 1);
  kernels::copy_and_demote(slots.of(me), input, first);
  kernels::copy_and_demote(slots.of(me) + last, input + last, size - last);
  steps_.step(call.signature);

  const bool receives = call.is_receiver(me);
  const kernels::WriteMode mode = write_mode_of(call, call.input, ranks);
  const auto source = [&](int rank) { return slots.of(rank) + first; };
  combine(call, source, input + first, last - first, result(me),
          receives ? call.output + at + first : nullptr, mode);
  steps_.step(call.signature);

  for (int distance = 1; receives && distance < ranks; ++distance) {
    const int owner = (me + distance) % ranks;
    kernels::copy(call.output + at + start(owner), result(owner), start(owner + 1) - start(owner),
                  mode);
  }
}

void Reducer::reduce_scatter(const Collective& call) {
  const int me = steps_.rank();
  const int ranks = steps_.size();
  const BlockLayout blocks(ranks, call.bytes);
  const kernels::WriteMode mode = write_mode_of(call, call.to(me).data(), ranks);
  std::size_t at = 0;
  do {
    const std::size_t size = std::min(blocks.each(), call.bytes - at);
    const Slots slots = steps_.claim(blocks.all());
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != me) kernels::copy_and_demote(blocks.at(slots, me, peer), call.to(peer).data() + at, size);
    }
    steps_.step(call.signature);
    const auto source = [&](int rank) { return blocks.at(slots, rank, me); };
    const std::byte* mine = call.to(me).data() + at;
    if (mode == kernels::WriteMode::Streamed && ranks > 1) {
      // Only a kernel's second output can be streamed. The first goes over a hand that is spent.
      combine(call, source, mine, size, source(me == 0 ? 1 : 0), call.output + at, mode);
    } else {
      combine(call, source, mine, size, call.output + at);
    }
    for (int peer = 0; ranks > 2 && peer < ranks; ++peer) {
      if (peer != me) kernels::take_ownership(source(peer), size);
    }
    at += size;
  } while (at < call.bytes);
}

}  // namespace rankwise::backends::shm
