#pragma once

#include <cstddef>
#include <memory>

#include "base/process.h"

// Memory that processes share. It has no name in any file system, so it ends with its last user and
// does not count against /dev/shm.

namespace rankwise::backends::shm {

std::size_t whole_pages(std::size_t bytes);

/// Nobody can shorten the file, which would give the others a SIGBUS.
Fd create_shared_file(const char* name, std::size_t bytes);

/// Allocates a range now, near this rank, so that a lack of memory is an error and not a SIGBUS.
void reserve(const Fd& file, std::size_t offset, std::size_t bytes);

/// `protection` is as for mmap.
std::shared_ptr<std::byte> map_shared_file(const Fd& file, std::size_t bytes, int protection);

}  // namespace rankwise::backends::shm
