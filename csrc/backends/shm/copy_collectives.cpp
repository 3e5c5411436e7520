#include "backends/shm/copy_collectives.h"

#include <algorithm>

namespace rankwise::backends::shm {
namespace {

constexpr std::size_t kMaxChunkBytes = std::size_t{256} << 10;
constexpr std::size_t kMinChunkBytes = std::size_t{16} << 10;

void put(std::byte* to, ConstBytes from) { kernels::copy_and_demote(to, from.data(), from.size()); }

/// Ends a step whose bytes this rank has put in place, and takes its share from every sender.
/// `source(peer)` says where that lies, and `alone` that nobody else reads it.
template <class Source>
void exchange(StepBarrier& steps, const Collective& call, std::size_t at, std::size_t size, bool alone,
              Source source) {
  const int me = steps.rank();
  const int ranks = steps.size();
  steps.publish(call.signature);
  if (!call.is_receiver(me)) return steps.await(call.signature);

  const std::size_t parts = call.one_sender() ? 1 : call.has_part_per_receiver() ? 2 * ranks : ranks + 1;
  const kernels::WriteMode mode = kernels::write_mode_for(parts * call.bytes, ranks);
  // Until the first step has ended, the ranks may still disagree, and no output may be written.
  if (at == 0) steps.await(call.signature);
  if (call.is_sender(me)) {
    const Bytes to = window(call.from(me), at, size);
    const std::byte* from = window(call.to(me), at, size).data();
    if (to.data() != from) kernels::copy(to.data(), from, to.size(), mode);
  }
  if (at > 0) steps.await(call.signature);

  // When two ranks swap, each writes next where it has read, and so takes the lines over anyway.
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

/// With one sender or receiver, the two copies overlap only if there are several chunks, and
/// a core for each rank.
std::size_t chunk_bytes(const Collective& call, bool oversubscribed) {
  if (oversubscribed || call.kind == OpKind::AllGather) return kMaxChunkBytes;
  return std::clamp(call.bytes / 4 / kLine * kLine, kMinChunkBytes, kMaxChunkBytes);
}

}  // namespace

BlockLayout::BlockLayout(int ranks, std::size_t part_bytes) : ranks_(ranks), each_(part_bytes) {
  if (part_bytes > kMaxChunkBytes || all() > kMaxChunkBytes) {
    each_ = kMaxChunkBytes / std::max(ranks - 1, 1) / kLine * kLine;
  }
}

void broadcast_or_gather(StepBarrier& steps, const Collective& call) {
  const int me = steps.rank();
  const bool needed = call.is_sender(me) && !(call.one_receiver() && me == call.root);
  const bool alone = call.one_receiver() || steps.size() == 2;
  const std::size_t chunk = chunk_bytes(call, steps.oversubscribed());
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

}  // namespace rankwise::backends::shm
