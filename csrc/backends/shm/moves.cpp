#include "backends/shm/moves.h"

#include <algorithm>
#include <cstring>

namespace rankwise::backends::shm {
namespace {

/// The bytes from `at` to `at + size`, or as many of them as the part has.
template <class Span>
Span window(Span part, std::size_t at, std::size_t size) {
  return at < part.size() ? part.subspan(at, std::min(size, part.size() - at)) : Span{};
}

void put(std::byte* to, ConstBytes from) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

void take(Bytes to, const std::byte* from) {
  if (!to.empty() && to.data() != from) std::memcpy(to.data(), from, to.size());
}

/// Takes this rank's part of one step from every sender. `offset` is its place in their areas.
void collect(const Lockstep& steps, const Collective& call, Area area, std::size_t offset,
             std::size_t at, std::size_t size) {
  const int me = steps.rank();
  if (!call.is_receiver(me)) return;
  // Our own part comes first, while it is in the cache. Each rank then starts at a different peer.
  if (call.is_sender(me)) {
    take(window(call.from(me), at, size), window(call.to(me), at, size).data());
  }
  for (int distance = 1; distance < steps.size(); ++distance) {
    const int peer = me + distance < steps.size() ? me + distance : me + distance - steps.size();
    if (call.is_sender(peer)) take(window(call.from(peer), at, size), area.of(peer) + offset);
  }
}

/// With one sender or receiver, the two copies overlap only if there are several chunks.
std::size_t chunk_bytes(const Collective& call) {
  constexpr std::size_t kMost = std::size_t{256} << 10;
  constexpr std::size_t kLeast = std::size_t{8} << 10;
  if (call.kind == OpKind::AllGather) return kMost;
  return std::clamp(call.bytes / 4 / kLine * kLine, kLeast, kMost);
}

}  // namespace

void share(Lockstep& steps, const Collective& call) {
  const int me = steps.rank();
  const bool needed = call.is_sender(me) && !(call.one_receiver() && me == call.root);
  const std::size_t chunk = chunk_bytes(call);
  std::size_t at = 0;
  do {
    const std::size_t size = std::min(chunk, call.bytes - at);
    const Area area = steps.claim(size);
    if (needed) put(area.of(me), window(call.to(me), at, size));
    steps.step(call.signature);
    collect(steps, call, area, 0, at, size);
    at += size;
  } while (at < call.bytes);
}

void deal(Lockstep& steps, const Collective& call) {
  const int me = steps.rank();
  const std::size_t hand = hand_bytes(steps, call.bytes);
  std::size_t at = 0;
  do {
    const Area area = steps.claim(hand * steps.size());
    for (int peer = 0; call.is_sender(me) && peer < steps.size(); ++peer) {
      if (peer != me) put(area.of(me) + peer * hand, window(call.to(peer), at, hand));
    }
    steps.step(call.signature);
    collect(steps, call, area, me * hand, at, hand);
    at += hand;
  } while (at < call.bytes);
}

}  // namespace rankwise::backends::shm
