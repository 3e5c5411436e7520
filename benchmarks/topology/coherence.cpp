#include "coherence.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <ctime>

#include "kernels/reduce.h"

namespace coherence {
namespace {

constexpr std::size_t kLineBytes = 64;

struct Rank {
  ucontext_t context{};
  std::vector<std::byte> stack = std::vector<std::byte>(std::size_t{128} << 10);
  std::uint64_t cache = 0;  ///< It has one bit set.
  std::size_t crossings = 0;
  bool done = false;
};

std::uintptr_t start;
std::vector<std::uint64_t> holders;  ///< For each line, a bit for each cache that has a copy.
ucontext_t scheduler;
Rank* running;
std::function<void()> entry;

void touch(const volatile void* address, std::size_t size, bool writes) {
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - start;
  if (running == nullptr || size == 0 || offset / kLineBytes >= holders.size()) return;
  for (std::size_t line = offset / kLineBytes; line <= (offset + size - 1) / kLineBytes; ++line) {
    const bool elsewhere = (holders[line] & ~running->cache) != 0;
    if (elsewhere && (writes || (holders[line] & running->cache) == 0)) ++running->crossings;
    holders[line] = (writes ? 0 : holders[line]) | running->cache;
  }
}

/// The compiler treats getcontext like setjmp, so it has a function of its own.
void prepare(Rank& rank) {
  getcontext(&rank.context);
  rank.context.uc_stack = {rank.stack.data(), 0, rank.stack.size()};
  rank.context.uc_link = &scheduler;
  makecontext(
      &rank.context, [] { entry(); }, 0);
}

}  // namespace

void watch(std::span<const std::byte> memory) {
  start = reinterpret_cast<std::uintptr_t>(memory.data());
  holders.assign(memory.size() / kLineBytes, 0);
}

void run(const std::vector<int>& caches, const std::function<void(int)>& body) {
  std::vector<Rank> ranks(caches.size());
  entry = [&] {
    body(static_cast<int>(running - ranks.data()));
    running->done = true;
  };
  for (Rank& rank : ranks) {
    rank.cache = std::uint64_t{1} << caches[&rank - ranks.data()];
    prepare(rank);
  }
  while (!std::ranges::all_of(ranks, &Rank::done)) {
    for (Rank& rank : ranks) {
      running = &rank;
      if (!rank.done) swapcontext(&scheduler, &rank.context);
    }
  }
  running = nullptr;
}

std::size_t crossings() { return running->crossings; }

}  // namespace coherence

using coherence::touch;

// The kernels only note what they would read and write.
namespace rankwise::kernels {

bool shared_lines_are_slow() { return true; }

void copy_long(std::byte* to, const std::byte* from, std::size_t size, WriteMode /*mode*/,
               std::byte* consumed) {
  touch(from, size, consumed != nullptr);
  touch(to, size, true);
}

void reduce(DType dtype, ReduceOp /*op*/, const Reduction& reduction) {
  const std::size_t size = reduction.count * dtype.size();
  for (int i = 0; i < reduction.source_count; ++i) touch(reduction.sources[i], size, false);
  touch(reduction.out, size, true);
  touch(reduction.copy, size, true);
}

}  // namespace rankwise::kernels

// The compiler and the C library fix these names.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-*,cert-*)
extern "C" {

int sched_yield() noexcept {
  return swapcontext(&coherence::running->context, &coherence::scheduler);
}

/// Time stands still, so no waiter goes to sleep.
int clock_gettime(clockid_t, timespec* now) noexcept {
  *now = {};
  return 0;
}

void* __wrap_memcpy(void* to, const void* from, std::size_t size) {
  touch(from, size, false);
  touch(to, size, true);
  return std::memmove(to, from, size);
}

int __real_memcmp(const void* a, const void* b, std::size_t size);
int __wrap_memcmp(const void* a, const void* b, std::size_t size) {
  touch(a, size, false);
  touch(b, size, false);
  return __real_memcmp(a, b, size);
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void**, void*) {}
void __tsan_atomic_signal_fence(int) {}
void __tsan_read_range(void* at, std::size_t size) { touch(at, size, false); }
void __tsan_write_range(void* at, std::size_t size) { touch(at, size, true); }

#define PLAIN(bytes)                                             \
  void __tsan_read##bytes(void* at) { touch(at, bytes, false); } \
  void __tsan_write##bytes(void* at) { touch(at, bytes, true); }
PLAIN(1);
PLAIN(2);
PLAIN(4);
PLAIN(8);
PLAIN(16);

#define ATOMIC(bits)                                                                  \
  using Word##bits = std::uint##bits##_t;                                             \
  Word##bits __tsan_atomic##bits##_load(const Word##bits* at, int) {                  \
    touch(at, 1, false);                                                              \
    return *at;                                                                       \
  }                                                                                   \
  void __tsan_atomic##bits##_store(Word##bits* at, Word##bits value, int) {           \
    touch(at, 1, true);                                                               \
    *at = value;                                                                      \
  }                                                                                   \
  Word##bits __tsan_atomic##bits##_fetch_add(Word##bits* at, Word##bits value, int) { \
    touch(at, 1, true);                                                               \
    return (*at += value) - value;                                                    \
  }                                                                                   \
  Word##bits __tsan_atomic##bits##_fetch_sub(Word##bits* at, Word##bits value, int) { \
    return __tsan_atomic##bits##_fetch_add(at, -value, 0);                            \
  }
ATOMIC(8) ATOMIC(32) ATOMIC(64)
}
// NOLINTEND(bugprone-reserved-identifier,readability-*,cert-*)
