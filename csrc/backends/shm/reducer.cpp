#include "backends/shm/reducer.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/shm/moves.h"
#include "kernels/reduce.h"

namespace rankwise::backends::shm {
namespace {

/// Up to this size, saving a step is worth more than sharing the work.
constexpr std::size_t kMaxWholeBytes = std::size_t{2} << 10;
constexpr std::size_t kChunkBytes = std::size_t{256} << 10;

}  // namespace

void Reducer::combine(const Collective& call, Area area, std::size_t offset, const std::byte* mine,
                      std::size_t size, std::byte* out, std::byte* copy) {
  const int ranks = steps_.size();
  for (int rank = 0; rank < ranks; ++rank) sources_[rank] = area.of(rank) + offset;
  sources_[steps_.rank()] = mine;
  const DType dtype = call.signature.dtype;
  const std::size_t count = size >> std::countr_zero(dtype.size());
  kernels::reduce(dtype, call.op(), {sources_.data(), ranks, count, out, copy, ranks});
}

void Reducer::reduce(const Collective& call) {
  if (call.bytes <= kMaxWholeBytes) return reduce_whole(call);
  for (std::size_t at = 0; at < call.bytes; at += kChunkBytes) {
    reduce_sliced(call, at, std::min(kChunkBytes, call.bytes - at));
  }
}

/// All publish everything, and each receiver reduces everything.
void Reducer::reduce_whole(const Collective& call) {
  const Area area = steps_.claim(call.bytes);
  std::copy_n(call.input, call.bytes, area.of(steps_.rank()));
  steps_.step(call.signature);
  if (call.is_receiver(steps_.rank())) combine(call, area, 0, call.input, call.bytes, call.output);
}

/// Each rank owns a slice of the chunk. It publishes the slices that others own, and reduces its
/// own straight from the caller's buffer. The result goes over the next rank's copy of that slice:
/// those lines were just read, so they are already in this core's cache.
void Reducer::reduce_sliced(const Collective& call, std::size_t at, std::size_t size) {
  const int me = steps_.rank();
  const int ranks = steps_.size();
  const std::size_t slice = ((size - 1) / ranks / kLine + 1) * kLine;
  const auto start = [&](int rank) { return std::min(rank * slice, size); };
  const Area area = steps_.claim_buffer();
  const auto result = [&](int rank) {
    return area.of(rank + 1 < ranks ? rank + 1 : 0) + start(rank);
  };

  const std::byte* input = call.input + at;
  const std::size_t first = start(me);
  const std::size_t last = start(me + 1);
  std::memcpy(area.of(me), input, first);
  std::memcpy(area.of(me) + last, input + last, size - last);
  steps_.step(call.signature);

  const bool receives = call.is_receiver(me);
  combine(call, area, first, input + first, last - first, result(me),
          receives ? call.output + at + first : nullptr);
  steps_.step(call.signature);

  for (int distance = 1; receives && distance < ranks; ++distance) {
    const int owner = (me + distance) % ranks;
    std::memcpy(call.output + at + start(owner), result(owner), start(owner + 1) - start(owner));
  }
}

void Reducer::reduce_scatter(const Collective& call) {
  const int me = steps_.rank();
  const std::size_t hand = hand_bytes(steps_, call.bytes);
  std::size_t at = 0;
  do {
    const std::size_t size = std::min(hand, call.bytes - at);
    const Area area = steps_.claim(hand * steps_.size());
    for (int peer = 0; peer < steps_.size(); ++peer) {
      if (peer != me) std::copy_n(call.to(peer).data() + at, size, area.of(me) + peer * hand);
    }
    steps_.step(call.signature);
    combine(call, area, me * hand, call.to(me).data() + at, size, call.output + at);
    at += size;
  } while (at < call.bytes);
}

}  // namespace rankwise::backends::shm
