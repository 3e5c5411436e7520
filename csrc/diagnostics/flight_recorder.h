#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/interface/p2p_channel.h"
#include "backends/interface/signature.h"
#include "base/ticks.h"
#include "rankwise/status.h"

namespace rankwise::diagnostics {

/// Records a group's latest calls. One thread at a time writes collectives, and one writes
/// messages. Any thread may read, and readers and writers never wait for each other.
class FlightRecorder {
 public:
  /// It keeps this many collectives, and as many messages.
  static constexpr std::size_t kCapacity = 1024;

  void begin(std::uint64_t number, const backends::Signature& call, std::uint64_t when) {
    collectives_.begin(number, std::bit_cast<Words>(call), when);
  }
  /// Any thread may end a collective that runs on a GPU. Number 0 stands for one that never began.
  void end(std::uint64_t number, CallRecord::State state, std::uint64_t when = ticks()) {
    if (number != 0) collectives_.end(number, state, when);
  }

  /// Returns the number of the message's entry, which the next two methods take.
  std::uint64_t begin_message(bool sends, const backends::Envelope& about, int peer,
                              std::uint64_t when);
  void await_message(std::uint64_t entry);
  void end_message(std::uint64_t entry, CallRecord::State state, std::uint64_t when = ticks()) {
    messages_.end(entry, state, when);
  }

  /// Returns the calls, oldest first. With `brief` it returns only the running ones and the last of
  /// each kind.
  std::vector<CallRecord> read(std::span<const int> global_ranks, bool brief) const;
  Activity activity() const;

 private:
  using Word = std::atomic<std::uint64_t>;
  using Words = std::array<std::uint64_t, 4>;

  /// An extra state for a message that is running and that a thread waits for.
  static constexpr std::uint64_t kAwaited = 3;

  struct Entry {
    std::uint64_t id;
    Words words;
    std::uint64_t start, end, state;
  };

  /// Entries are numbered from 1. A slot's id is 0 while it is rewritten, so a reader that sees the
  /// same id before and after has read one entry.
  class Ring {
   public:
    template <std::size_t N>
    void begin(std::uint64_t id, const std::array<std::uint64_t, N>& words, std::uint64_t when) {
      Slot& slot = at(id);
      slot.id.store(0, std::memory_order_relaxed);
      for (std::size_t i = 0; i < N; ++i) slot.words[i].store(words[i], std::memory_order_release);
      slot.start.store(when, std::memory_order_release);
      slot.id.store(id, std::memory_order_release);
    }

    void end(std::uint64_t id, std::uint64_t state, std::uint64_t when) {
      Slot& slot = at(id);
      if (slot.id.load(std::memory_order_relaxed) != id) return;
      slot.end.store(when, std::memory_order_release);
      slot.outcome.store(id * 4 + state, std::memory_order_release);
    }

    /// Whether the slot for `id` holds a call that has not ended.
    bool is_busy(std::uint64_t id) const;
    /// Returns the entries in the order of their ids.
    std::vector<Entry> read() const;

   private:
    struct alignas(64) Slot {
      Word id;
      std::array<Word, 4> words;
      Word start, end;
      Word outcome;  ///< It includes the entry's id, so a new entry need not reset it.

      std::uint64_t state(std::uint64_t of) const;
    };

    Slot& at(std::uint64_t id) const { return (*slots_)[id % kCapacity]; }

    std::unique_ptr<std::array<Slot, kCapacity>> slots_ =
        std::make_unique<std::array<Slot, kCapacity>>();
  };

  Ring collectives_;
  Ring messages_;
  std::uint64_t last_message_ = 0;
};

}  // namespace rankwise::diagnostics
