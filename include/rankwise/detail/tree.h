#pragma once

// What is in `detail` serves the Python module. It is not API, and may change in any release.

#include <cstdint>
#include <string>
#include <vector>

#include "rankwise/buffer.h"

namespace rankwise::detail {

/// The arrays in nested containers, which one call reduces or broadcasts together.
struct Tree {
  struct Leaf {
    const void* input;
    void* output;  ///< It may be the input. It is null where a broadcast's source needs no copy.
    std::size_t count;
    DType dtype;
    std::uint32_t node;  ///< Its index in what describe() returns.

    std::size_t bytes() const { return count * dtype.size(); }
  };

  /// A container or a leaf, in words.
  struct Node {
    std::string path;     ///< Such as "x['layers'][0]".
    std::string content;  ///< Such as "a dict" or "float32[2, 3]".
  };

  virtual ~Tree() = default;

  /// Lists each container before what it holds. It serves errors only, and may run on any thread.
  virtual std::vector<Node> describe() const = 0;

  /// Their order depends only on their paths.
  std::vector<Leaf> leaves;
  /// It is equal for trees whose nodes are, in any order.
  std::uint64_t checksum = 0;
};

}  // namespace rankwise::detail
