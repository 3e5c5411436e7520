#pragma once

// The inputs of a call, and the outputs that they must give. Inputs are small whole numbers, so
// every reduction is exact in every type and in any order, and results are compared bit for bit.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "plan.h"

namespace bench {

/// One rank's two buffers. A broadcast and an in-place call use only `output`.
class Buffers {
 public:
  using Memory = std::shared_ptr<std::byte>;

  /// Returns private memory that starts on a page.
  static Memory allocate(std::size_t bytes);

  explicit Buffers(std::size_t bytes, const std::function<Memory(std::size_t)>& source = allocate);

  const std::byte* input() const { return input_.get(); }
  std::byte* output() const { return output_.get(); }

  /// Writes this rank's input, and fills its output with a value that no result has.
  void prepare(const Cell& cell, int rank, int root);

  /// Stores zeros over this rank's input, as a program that computes between its calls would.
  void rewrite(const Cell& cell, int rank, int root);

  /// One memcpy of as many bytes as the call writes on this rank.
  void copy(const Cell& cell, int rank, int root);

  /// The elements of this rank's output that are wrong, after prepare and one call.
  std::uint64_t count_wrong(const Cell& cell, int rank, int root) const;

 private:
  Memory input_;
  Memory output_;
};

}  // namespace bench
