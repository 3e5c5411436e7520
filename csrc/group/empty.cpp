#include "group/empty.h"

#include <fmt/format.h>

#include <new>

#include "base/limits.h"
#include "group/group_impl.h"

namespace rankwise::group {
namespace {

/// Allocates at the call's place in the group's order, once all ranks have made the call.
struct AllocationStep final : Staging {
  AllocationStep(GroupImpl& owner, std::size_t size) : group(owner), bytes(size) {}

  void before() override {}
  void after() override {
    array = group.backend->allocate(signature, bytes);
    if (array) return;
    static constexpr std::align_val_t kPage{4096};
    array.reset(static_cast<std::byte*>(operator new(bytes, kPage)),
                [](std::byte* data) { operator delete(data, kPage); });
  }

  GroupImpl& group;
  std::size_t bytes;
  Signature signature{.dtype = {}, .kind = Signature::kEmpty};
  std::shared_ptr<std::byte> array;
};

}  // namespace

std::shared_ptr<std::byte> empty(GroupImpl& group, std::size_t count, std::size_t element_bytes) {
  group.fork_guard.require_same_process("group");
  require_not_reentrant();
  const std::size_t available = available_memory();
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, element_bytes, &bytes) || bytes > available) {
    throw std::invalid_argument(
        fmt::format("empty: {} elements of {} bytes are more than the {} bytes that this host has "
                    "available",
                    count, element_bytes, available));
  }
  AllocationStep step(group, bytes);
  group.sequencer->run({.staging = &step}, step.signature);
  return std::move(step.array);
}

}  // namespace rankwise::group
