#include "backends/shm/buffered_collectives.h"

#include <algorithm>

namespace rankwise::backends::shm {
namespace {

constexpr std::size_t kMaxChunkBytes = std::size_t{256} << 10;
constexpr std::size_t kMinChunkBytes = std::size_t{16} << 10;

void put(std::byte* to, ConstBytes from) { kernels::copy_and_demote(to, from.data(), from.size()); }

/// Finishes a step for which this rank has published its bytes, and copies its part from every
/// sender. `source(peer)` says where that part lies, and `alone` says that no other rank reads it.
template <class Source>
void exchange(StepBarrier& steps, const Collective& call, std::size_t at, std::size_t size,
              bool alone, Source source) {
  const int me = steps.rank();
  const int ranks = steps.size();
  steps.publish(call.signature);
  if (!call.is_receiver(me)) return steps.await(call.signature);

  const kernels::WriteMode mode = call.write_mode(ranks);
  // Until the first step has ended, the ranks may still disagree, and no output may be written.
  if (at == 0) steps.await(call.signature);
  if (call.is_sender(me)) {
    const Bytes to = window(call.from(me), at, size);
    const std::byte* from = window(call.to(me), at, size).data();
    if (to.data() != from) kernels::copy(to.data(), from, to.size(), mode);
  }
  if (at > 0) steps.await(call.signature);

  // When two ranks swap, each next writes where it has just read, which takes ownership anyway.
  const bool consumes = alone && (ranks > 2 || call.one_sender() || call.one_receiver());
  for (int distance = 1; distance < ranks; ++distance) {
    const int peer = me + distance < ranks ? me + distance : me + distance - ranks;
    if (!call.is_sender(peer)) continue;
    const Bytes to = window(call.from(peer), at, size);
    if (consumes) {
      kernels::copy_and_take_ownership(to.data(), source(peer), to.size(), mode);
    } else {
      kernels::copy(to.data(), source(peer), to.size(), mode);
    }
  }
}

/// With one sender or one receiver, the copy in and the copy out overlap in time only if there are
/// several chunks and each rank has a core.
std::size_t chunk_bytes(const Collective& call, WaitMode wait_mode) {
  if (wait_mode != WaitMode::Spin || call.kind == OpKind::AllGather) return kMaxChunkBytes;
  return std::clamp(call.bytes / 4 / kLine * kLine, kMinChunkBytes, kMaxChunkBytes);
}

/// The buffer layout of scatter, all_to_all and reduce_scatter: in one step, each sender's slot has
/// one block for each of the other ranks.
class BlockLayout {
 public:
  BlockLayout(int ranks, std::size_t part_bytes) : ranks_(ranks), each_(part_bytes) {
    if (part_bytes > kMaxChunkBytes || all() > kMaxChunkBytes) {
      each_ = kMaxChunkBytes / std::max(ranks - 1, 1) / kLine * kLine;
    }
  }

  /// The size of a block, which is a multiple of every element that can be reduced.
  std::size_t each() const { return each_; }
  std::size_t all() const { return each_ * (ranks_ - 1); }

  std::byte* at(const Slots& slots, int sender, int receiver) const {
    const int distance = receiver > sender ? receiver - sender : receiver + ranks_ - sender;
    return slots.of(sender) + (distance - 1) * each_;
  }

 private:
  int ranks_;
  std::size_t each_;
};

void broadcast_or_gather(StepBarrier& steps, const Collective& call) {
  const int me = steps.rank();
  const bool needed = call.is_sender(me) && !(call.one_receiver() && me == call.root);
  const bool alone = call.one_receiver() || steps.size() == 2;
  const std::size_t chunk = chunk_bytes(call, steps.wait_mode());
  std::size_t at = 0;
  do {
    const std::size_t size = std::min(chunk, call.bytes - at);
    const Slots slots = steps.claim(size);
    if (needed && steps.size() > 1) put(slots.of(me), window(call.to(me), at, size));
    exchange(steps, call, at, size, alone, [&](int peer) { return slots.of(peer); });
    at += size;
  } while (at < call.bytes);
}

void scatter_or_all_to_all(StepBarrier& steps, const Collective& call) {
  const int me = steps.rank();
  const BlockLayout blocks(steps.size(), call.bytes);
  std::size_t at = 0;
  do {
    const Slots slots = steps.claim(blocks.all());
    for (int peer = 0; call.is_sender(me) && peer < steps.size(); ++peer) {
      if (peer != me) put(blocks.at(slots, me, peer), window(call.to(peer), at, blocks.each()));
    }
    exchange(steps, call, at, blocks.each(), true,
             [&](int peer) { return blocks.at(slots, peer, me); });
    at += blocks.each();
  } while (at < call.bytes);
}

/// Whether saving a step is worth more than sharing the work.
bool is_small(std::size_t bytes, int ranks) {
  constexpr std::size_t kMostRead = std::size_t{16} << 10;
  return bytes <= kLine || (bytes <= kMostRead && bytes * (ranks - 1) <= kMostRead);
}

/// Combines `size` bytes: this rank's from `mine`, and each other rank's from `source(rank)`. One
/// call of a kernel combines them in rank order, so a result depends on neither length nor
/// algorithm.
template <class Source>
void combine(StepBarrier& steps, const Collective& call, Source source, const std::byte* mine,
             std::size_t size, std::byte* out, std::byte* copy = nullptr,
             kernels::WriteMode copy_mode = {}) {
  const int ranks = steps.size();
  const std::span sources = steps.scratch();
  for (int rank = 0; rank < ranks; ++rank) {
    sources[rank] = rank == steps.rank() ? mine : source(rank);
  }
  call.arithmetic.apply(sources, {out, size}, copy, copy_mode);
}

/// Every rank publishes its whole input, and each receiver reduces all of them.
void reduce_whole(StepBarrier& steps, const Collective& call) {
  const Slots slots = steps.claim(call.bytes);
  kernels::copy_and_demote(slots.of(steps.rank()), call.input, call.bytes);
  const std::byte* result = nullptr;
  if (steps.reduces_in_tree(call.bytes)) {
    result = steps.step_reducing(call, slots);
  } else {
    steps.step(call.signature);
  }
  if (!call.is_receiver(steps.rank())) return;
  if (result != nullptr) return kernels::copy(call.output, result, call.bytes);
  const auto source = [&](int rank) { return slots.of(rank); };
  combine(steps, call, source, call.input, call.bytes, call.output);
}

/// Each rank owns a slice of the chunk. It publishes the slices that others own, and reduces its
/// own straight from the caller's buffer. The result goes over the next rank's copy of that slice:
/// those lines were just read, so they are already in this core's cache.
void reduce_sliced(StepBarrier& steps, const Collective& call, std::size_t at, std::size_t size) {
  const int me = steps.rank();
  const int ranks = steps.size();
  const EvenSlices slices(size, ranks);
  const Slots slots = steps.claim_buffer();
  const auto result = [&](int rank) {
    return slots.of(rank + 1 < ranks ? rank + 1 : 0) + slices.start(rank);
  };

  const std::byte* input = call.input + at;
  const std::size_t first = slices.start(me);
  const std::size_t last = slices.start(me + 1);
  kernels::copy_and_demote(slots.of(me), input, first);
  kernels::copy_and_demote(slots.of(me) + last, input + last, size - last);
  steps.step(call.signature);

  const bool receives = call.is_receiver(me);
  const kernels::WriteMode mode = call.write_mode(ranks);
  const auto source = [&](int rank) { return slots.of(rank) + first; };
  combine(steps, call, source, input + first, last - first, result(me),
          receives ? call.output + at + first : nullptr, mode);
  steps.step(call.signature);

  for (int distance = 1; receives && distance < ranks; ++distance) {
    const int owner = (me + distance) % ranks;
    kernels::copy(call.output + at + slices.start(owner), result(owner), slices.size(owner), mode);
  }
}

void reduce_scatter(StepBarrier& steps, const Collective& call) {
  const int me = steps.rank();
  const int ranks = steps.size();
  const BlockLayout blocks(ranks, call.bytes);
  const kernels::WriteMode mode =
      call.output == call.to(me).data() ? kernels::WriteMode::Cached : call.write_mode(ranks);
  std::size_t at = 0;
  do {
    const Slots slots = steps.claim(blocks.all());
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != me) put(blocks.at(slots, me, peer), window(call.to(peer), at, blocks.each()));
    }
    steps.step(call.signature);
    const auto source = [&](int rank) { return blocks.at(slots, rank, me); };
    const std::byte* mine = window(call.to(me), at, blocks.each()).data();
    const std::size_t size = window(call.to(me), at, blocks.each()).size();
    if (mode == kernels::WriteMode::Streamed && ranks > 1) {
      // Only a kernel's second output can be streamed, so the first overwrites an input block that
      // is no longer needed.
      combine(steps, call, source, mine, size, source(me == 0 ? 1 : 0), call.output + at, mode);
    } else {
      combine(steps, call, source, mine, size, call.output + at);
    }
    for (int peer = 0; ranks > 2 && peer < ranks; ++peer) {
      if (peer != me) kernels::take_ownership(source(peer), size);
    }
    at += blocks.each();
  } while (at < call.bytes);
}

}  // namespace

void run_buffered(StepBarrier& steps, const Collective& call) {
  switch (call.kind) {
    case OpKind::Barrier:
      return steps.step(call.signature);
    case OpKind::AllReduce:
    case OpKind::Reduce:
      if (is_small(call.bytes, steps.size())) return reduce_whole(steps, call);
      for (std::size_t at = 0; at < call.bytes; at += StepBarrier::kBufferBytes) {
        reduce_sliced(steps, call, at, std::min(StepBarrier::kBufferBytes, call.bytes - at));
      }
      return;
    case OpKind::ReduceScatter:
      return reduce_scatter(steps, call);
    case OpKind::Scatter:
    case OpKind::AllToAll:
      return scatter_or_all_to_all(steps, call);
    default:
      return broadcast_or_gather(steps, call);
  }
}

}  // namespace rankwise::backends::shm
