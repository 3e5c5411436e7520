#include "kernels/reduce.h"

#include <array>
#include <cstdint>

#include "kernels/isa_dispatch.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace rankwise::kernels {

namespace {

#if defined(__x86_64__)

constexpr std::uint64_t kModeBits = 0xe040;  // Flush to zero, rounding, denormals are zero.
std::uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(std::uint64_t value) { _mm_setcsr(static_cast<unsigned>(value)); }

#else

constexpr std::uint64_t kModeBits = 0x3c80000;  // Default NaN, flush to zero, rounding.
std::uint64_t float_control() {
  std::uint64_t value = 0;
  asm volatile("mrs %0, fpcr" : "=r"(value));
  return value;
}
void set_float_control(std::uint64_t value) { asm volatile("msr fpcr, %0" : : "r"(value)); }

#endif

/// A rank that flushes denormals, as some frameworks can, must still get everyone else's bits.
class DefaultFloatModes {
 public:
  DefaultFloatModes() {
    if ((before_ & kModeBits) != 0) set_float_control(before_ & ~kModeBits);
  }
  ~DefaultFloatModes() {
    if ((before_ & kModeBits) != 0) set_float_control(before_);
  }

 private:
  std::uint64_t before_ = float_control();
};

constexpr std::size_t kOps = static_cast<std::size_t>(ReduceOp::Bxor) + 1;

using Table = std::array<std::array<Kernel, kOps>, DType::Opaque + 1>;

[[gnu::noinline]] Table best_kernels() {
  Table kernels{};
  for (std::uint32_t code = 0; code < DType::Opaque; ++code) {
    for (std::size_t index = 0; index < kOps; ++index) {
      kernels[code][index] = instruction_sets().front().find(static_cast<DType::Code>(code),
                                                             static_cast<ReduceOp>(index));
    }
  }
  return kernels;
}

[[gnu::always_inline]] inline Kernel best_kernel(DType dtype, ReduceOp op) {
  static const Table table = best_kernels();
  const auto index = static_cast<std::size_t>(op);
  return index < kOps ? table[dtype.code()][index] : nullptr;
}

/// What comes before the first whole line is cached, and so is all if no element starts that line.
[[gnu::noinline]] void reduce_streamed(Kernel kernel, std::size_t element, Reduction rest) {
  const std::size_t to_line = -reinterpret_cast<std::uintptr_t>(rest.copy) % kCacheLine;
  Reduction head = rest;
  head.copy_mode = WriteMode::Cached;
  if (to_line % element != 0 || to_line / element >= head.count) return kernel(head);
  head.count = to_line / element;
  kernel(head);
  rest.start = to_line;
  kernel(rest);
}

}  // namespace

bool can_reduce(DType dtype, ReduceOp op) { return best_kernel(dtype, op) != nullptr; }

void reduce(DType dtype, ReduceOp op, const Reduction& reduction) {
  const DefaultFloatModes modes;
  const Kernel kernel = best_kernel(dtype, op);
  if (reduction.copy_mode == WriteMode::Cached) return kernel(reduction);
  reduce_streamed(kernel, dtype.size(), reduction);
}

void widen(DType half, const std::byte* from, std::byte* to, std::size_t count) {
  const DefaultFloatModes modes;
  instruction_sets().front().convert(half.code(), true, from, to, count);
}

void narrow(DType half, const std::byte* from, std::byte* to, std::size_t count) {
  const DefaultFloatModes modes;
  instruction_sets().front().convert(half.code(), false, from, to, count);
}

}  // namespace rankwise::kernels
