#include "kernels/copy.h"

#include <cstring>

#include "kernels/sets.h"

namespace rankwise::kernels {
namespace {

/// Below this, the C library's short cases win.
constexpr std::size_t kMinLoopBytes = 512;

auto best_loop() {
  static const auto loop = instruction_sets().front().copy;
  return loop;
}

}  // namespace

void copy(std::byte* to, const std::byte* from, std::size_t size, Stores stores) {
  if (size >= kMinLoopBytes) return best_loop()(to, from, size, stores, nullptr);
  if (size > 0) std::memcpy(to, from, size);
}

void consume(std::byte* to, std::byte* from, std::size_t size, Stores stores) {
  if (size >= kMinLoopBytes) return best_loop()(to, from, size, stores, from);
  kernels::copy(to, from, size);
}

}  // namespace rankwise::kernels
