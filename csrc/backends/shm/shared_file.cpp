#include "backends/shm/shared_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "base/failure.h"

namespace rankwise::backends::shm {

std::size_t whole_pages(std::size_t bytes) {
  static const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

Fd create_shared_file(const char* name, std::size_t bytes) {
  Fd file(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    throw_errno("create shared memory");
  }
  return file;
}

void reserve(const Fd& file, std::size_t offset, std::size_t bytes) {
  // An interrupted call may undo all its work, so a profiler's timer could keep a long one from
  // ever ending.
  constexpr std::size_t kPiece = std::size_t{2} << 20;
  for (std::size_t at = 0; at < bytes; at += kPiece) {
    const auto length = static_cast<off_t>(std::min(kPiece, bytes - at));
    while (fallocate(file.get(), 0, static_cast<off_t>(offset + at), length) != 0) {
      if (errno != EINTR) throw_errno(fmt::format("reserve {} bytes of shared memory", bytes));
    }
  }
}

std::shared_ptr<std::byte> map_shared_file(const Fd& file, std::size_t bytes, int protection) {
  void* mapped = mmap(nullptr, bytes, protection, MAP_SHARED, file.get(), 0);
  if (mapped == MAP_FAILED) throw_errno(fmt::format("map {} bytes of shared memory", bytes));
  return {static_cast<std::byte*>(mapped), [bytes](std::byte* data) { munmap(data, bytes); }};
}

}  // namespace rankwise::backends::shm
