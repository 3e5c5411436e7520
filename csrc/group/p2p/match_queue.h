#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <utility>

#include "group/types.h"

namespace rankwise::group {

/// What pairs a message with a receive. The tags must be equal, except that GPUs pair their
/// messages in order, whatever the tags.
struct MatchKey {
  int peer = 0;
  std::int64_t tag = 0;
  bool gpu = false;

  friend bool operator==(const MatchKey&, const MatchKey&) = default;
};

/// Receives that wait for their messages, or messages that wait for their receives. Finding the
/// oldest one for a key takes constant time, unless the queue mixes GPU and host memory.
template <class Item>
class MatchQueue {
 public:
  struct Entry {
    MatchKey key;
    std::uint64_t serial;  ///< It grows from one entry to the next.
    Item item;
  };

  /// It stays valid until its entry is taken.
  using Place = typename std::list<Entry>::iterator;

  bool empty() const { return buckets_.empty(); }

  Place add(const MatchKey& key, std::uint64_t serial, Item item) {
    std::list<Entry>& bucket = buckets_[bucket_of(key)];
    auto next = bucket.end();
    while (next != bucket.begin() && std::prev(next)->serial > serial) --next;
    on_gpu_ += key.gpu ? 1 : 0;
    return bucket.insert(next, {key, serial, std::move(item)});
  }

  /// The oldest entry that pairs with the key.
  std::optional<Place> find(const MatchKey& key) {
    std::optional<Place> found;
    if (empty()) return found;
    if (const auto host = buckets_.find({key.peer, key.tag, false}); host != buckets_.end()) {
      found = host->second.begin();
    }
    const auto gpu = on_gpu_ > 0 ? buckets_.find({key.peer, 0, true}) : buckets_.end();
    if (gpu == buckets_.end()) return found;
    const auto first = std::ranges::find_if(
        gpu->second, [&](const Entry& entry) { return key.gpu || entry.key.tag == key.tag; });
    return first != gpu->second.end() ? older(found, first) : found;
  }

  Item take(Place place) {
    const auto bucket = buckets_.find(bucket_of(place->key));
    Item item = std::move(place->item);
    on_gpu_ -= place->key.gpu ? 1 : 0;
    bucket->second.erase(place);
    if (bucket->second.empty()) buckets_.erase(bucket);
    return item;
  }

  /// Visits the items in no particular order.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [key, bucket] : buckets_) {
      for (const Entry& entry : bucket) visit(entry.item);
    }
  }

  static std::optional<Place> older(std::optional<Place> a, std::optional<Place> b) {
    return !a || (b && (*b)->serial < (*a)->serial) ? b : a;
  }

 private:
  /// Consecutive tags get consecutive hashes, which causes fewer cache misses.
  struct Hash {
    std::size_t operator()(const MatchKey& key) const noexcept {
      constexpr std::size_t kSpread = 0x9e3779b97f4a7c15;
      return static_cast<std::size_t>(key.tag) + static_cast<std::size_t>(key.peer) * kSpread;
    }
  };

  static MatchKey bucket_of(const MatchKey& key) {
    return key.gpu ? MatchKey{key.peer, 0, true} : key;
  }

  std::unordered_map<MatchKey, std::list<Entry>, Hash> buckets_;
  std::size_t on_gpu_ = 0;
};

struct Transfer;
using TransferPtr = std::shared_ptr<Transfer>;

/// What is known of a message apart from its packet.
struct Arrival {
  int sender;
  std::uint64_t serial;
  bool charged = true;     ///< Whether it would still count against its sender's window.
  TransferPtr own_send{};  ///< A long message to this very rank, which is copied when matched.
};

/// A message that came before its receive.
struct UnexpectedMessage {
  Arrival arrival;
  Envelope envelope;
  std::vector<std::byte> payload;
};

using PostedQueue = MatchQueue<TransferPtr>;
using UnexpectedQueue = MatchQueue<UnexpectedMessage>;

}  // namespace rankwise::group
