#include "kernels/copy.h"

#include "kernels/sets.h"

namespace rankwise::kernels {

void copy_long(std::byte* to, const std::byte* from, std::size_t size, Stores stores,
               std::byte* consumed) {
  static const auto loop = instruction_sets().front().copy;
  loop(to, from, size, stores, consumed);
}

}  // namespace rankwise::kernels
