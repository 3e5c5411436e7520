#pragma once

#include <atomic>
#include <cstdint>

namespace bench {

/// Measures how long a store by rank 0 or 1 takes to reach the other, with no library between.
///
/// A hypervisor may move two pinned virtual cores between sharing a cache and not, from one second
/// to the next. That changes every time severalfold, so a comparison must hold it fixed.
class LatencyProbe {
 public:
  /// On rank 0: makes the memory.
  LatencyProbe();
  /// On rank 1: opens what rank 0 has made.
  explicit LatencyProbe(std::uint64_t address);
  ~LatencyProbe();
  LatencyProbe(const LatencyProbe&) = delete;
  LatencyProbe& operator=(const LatencyProbe&) = delete;

  std::uint64_t address() const;

  /// Both ranks call these together.
  double nanoseconds();

  /// Each rank raises a flag and waits for the other's.
  void exchange() {
    flags_[leads_ ? 0 : 1].turn.store(++turn_, std::memory_order_release);
    while (flags_[leads_ ? 1 : 0].turn.load(std::memory_order_acquire) < turn_) {
#if defined(__x86_64__)
      __builtin_ia32_pause();  // Reading less often lets the writer have its line sooner.
#endif
    }
  }

 private:
  struct alignas(128) Flag {
    std::atomic<std::uint64_t> turn;
  };

  LatencyProbe(int file, bool leads);

  int file_;
  bool leads_;
  Flag* flags_;
  std::uint64_t turn_ = 0;
};

}  // namespace bench
