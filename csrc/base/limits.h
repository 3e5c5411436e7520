#pragma once

// The process's limits on descriptors and memory. libuv, OpenSSL, UCX and the dynamic loader can
// abort or crash when they run into one, so we look for room before we call them.

#include <cstddef>
#include <string>
#include <string_view>

namespace rankwise {

/// Names the limit behind an errno, as in "out of descriptors; raise `ulimit -n`, which is 1024".
/// For any other errno it is the system's text.
std::string explain_errno(int error);

/// Whether `ulimit -v` or `ulimit -d` is set.
bool memory_is_limited();

/// Whether those limits leave room for that many more bytes. It allocates nothing.
bool has_memory(std::size_t bytes);

/// How much more memory the host can provide, by the kernel's estimate, with its swap space.
std::size_t available_memory();

/// What must be left once a thread has started, for the libraries that cannot report a shortage.
/// A thread's stack and heap can take 72 MiB of address space.
std::size_t memory_headroom();
void raise_memory_headroom(std::size_t bytes);

/// Memory that is set aside, for what must be done when the rest has run out.
class MemoryReserve {
 public:
  /// Throws Error if there is no room for it.
  explicit MemoryReserve(std::size_t bytes);
  ~MemoryReserve() { release(); }
  MemoryReserve(const MemoryReserve&) = delete;
  MemoryReserve& operator=(const MemoryReserve&) = delete;

  void release();

 private:
  void* start_;
  std::size_t bytes_;
};

/// These throw Error, which says that it cannot do `action` and names the limit.
void require_memory(std::size_t bytes, std::string_view action);
void require_descriptors(int count, std::string_view action);

}  // namespace rankwise
