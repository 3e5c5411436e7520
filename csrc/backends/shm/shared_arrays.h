#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "backends/shm/step_barrier.h"

namespace rankwise::backends::shm {

/// Says where bytes lie in a group's shared arrays, to any rank of the host. 0 is no such place.
using SharedAddress = std::uint64_t;

/// Inputs from this size on are read where they lie. A smaller one is still in its owner's cache,
/// and writing it again after a peer has read it would cost more than the copy that was saved.
inline constexpr std::size_t kMinDirectBytes = std::size_t{256} << 10;

/// A lender sets this if it stops waiting for its readers, which only a failure makes it do. Its
/// program may then overwrite or free the array, so a reader checks it once it has finished.
class Revocation {
 public:
  void revoke(int lender) { lender_.exchange(lender + 1); }

  /// Returns the lender, or -1 if all that this thread has read so far was still lent.
  int check() const {
#if defined(__x86_64__)
    std::atomic_signal_fence(std::memory_order_seq_cst);  // This processor keeps loads in order.
#else
    asm volatile("dmb ishld" ::: "memory");
#endif
    return lender_.load() - 1;
  }

 private:
  std::atomic<int> lender_;
};

/// The arrays of Group::empty. One allocation is one file with a part for each rank. A rank maps
/// all of it, and can write only its own part.
class SharedArrays {
 public:
  /// All ranks must call it, once they have agreed on the call. Their sizes may differ.
  std::shared_ptr<std::byte> allocate(StepBarrier& steps, const Signature& call, std::size_t bytes);

  /// Whether allocate() has been called. Between collectives, all ranks get the same answer.
  bool in_use() const { return in_use_.load(std::memory_order_relaxed); }

  // Any thread may call the rest.

  /// Returns 0 unless the bytes lie in one of this rank's arrays.
  SharedAddress address_of(ConstBytes bytes) const;
  /// Returns null if all ranks have freed that array.
  std::shared_ptr<const std::byte> resolve(SharedAddress address) const;

 private:
  struct Allocation {
    std::shared_ptr<std::byte> mapping;
    SharedAddress start;
    ConstBytes own;
  };

  void add(const Allocation& made, int ranks);

  std::atomic<bool> in_use_{false};
  SharedAddress next_ = 1;  ///< No address is used twice.
  mutable std::mutex mutex_;
  std::map<SharedAddress, Allocation> by_end_;
  std::map<const std::byte*, const Allocation*> by_own_part_;
};

}  // namespace rankwise::backends::shm
