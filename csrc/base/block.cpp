#include "rankwise/detail/block.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace rankwise::detail {

Block::Block(std::size_t size) : size_(size) {
  // Faulting in small pages would take longer than the transfer that fills them.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const bool huge = size >= 2 * kHugePage;
  void* bytes = nullptr;
  if (posix_memalign(&bytes, huge ? kHugePage : 64, std::max<std::size_t>(size, 1)) != 0) {
    throw std::bad_alloc();
  }
  bytes_.reset(static_cast<char*>(bytes));
  if (huge) madvise(bytes, size, MADV_HUGEPAGE);
}

}  // namespace rankwise::detail
