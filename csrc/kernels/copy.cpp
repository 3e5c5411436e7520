#include "kernels/copy.h"

#include "kernels/isa_dispatch.h"

namespace rankwise::kernels {

void copy_long(std::byte* to, const std::byte* from, std::size_t size, WriteMode mode,
               std::byte* consumed) {
  static const auto loop = instruction_sets().front().copy;
  loop(to, from, size, mode, consumed);
}

bool shared_lines_are_slow() {
#if defined(__x86_64__)
  return !__builtin_cpu_is("intel");
#else
  return true;
#endif
}

}  // namespace rankwise::kernels
