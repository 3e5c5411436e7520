#pragma once

#include <cstddef>

#include "backends/interface/backend.h"
#include "base/process.h"

namespace rankwise::backends::shm {

/// Zeroed memory that all ranks of a group have mapped. It has no name in any file system, so it
/// ends with its last user and does not count against /dev/shm.
class Segment {
 public:
  /// Collective.
  Segment(const Setup& setup, std::size_t bytes);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  /// Allocates a range now, near this rank, so that a lack of memory is an error and not a SIGBUS.
  void reserve(std::size_t offset, std::size_t bytes);

  std::byte* data() const { return data_; }

 private:
  Fd file_;
  std::size_t bytes_;
  std::byte* data_;
};

}  // namespace rankwise::backends::shm
