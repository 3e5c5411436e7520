#pragma once

#include <rankwise/detail/tree.h>
#include <rankwise/op.h>

#include <string_view>
#include <vector>

#include "operand.h"
#include "plain_tensor.h"

namespace rankwise::python {

/// Nested dicts, lists and tuples as the leaves of one call. It keeps them all alive. Making and
/// destroying it need the GIL.
class Tree final : public detail::Tree, Staging {
 public:
  /// Plain arrays are read here, and so are plain tensors in a blocking call. For any other leaf,
  /// `plan` returns a Leaf of _core/trees.py. `writes` is false on the source of a broadcast.
  Tree(py::handle root, py::handle plan, bool writes, bool is_blocking);

  /// It is false if there is no `plan`, and some leaf needs one. The tree is then of no use.
  bool is_complete() const { return is_complete_; }

  /// Null unless some leaf has to pass through a contiguous copy.
  Staging* staging() { return to_pack_.empty() && to_unpack_.empty() ? nullptr : this; }

  /// Returns the root, or a copy of it if some leaves have new values. The call must have
  /// succeeded.
  py::object result();

  std::vector<Node> describe() const override;

 private:
  enum Kind : std::uint8_t { Array, Dict, List, Tuple, Nothing, Labelled };

  /// How a container finds one of its items.
  struct Key {
    py::object object;       ///< It is null for a position.
    std::int64_t index = 0;  ///< The position, or a key that is an integer.
    std::string_view text;   ///< A key that is a string, the repr of another, or a field's name.
    bool is_string = false;
  };

  struct Entry {
    /// As an aggregate, it would first be cleared with a slow string instruction.
    Entry(py::handle held, Key&& found_by, std::uint64_t hash, std::uint32_t container)
        : value(py::reinterpret_borrow<py::object>(held)),
          key(std::move(found_by)),
          path(hash),
          parent(container) {}

    py::object value;
    Key key;
    std::uint64_t path;  ///< A hash of the keys that lead here.
    std::uint32_t parent;
    Kind kind = Array;
    std::uint32_t first_dimension = 0;  ///< With `ndim`, its part of `dimensions_`.
    std::uint32_t ndim = 0;
    DType dtype{};
    std::string_view label{};
  };

  void visit(py::handle value, Key key, std::uint32_t parent);
  void visit_items(std::uint32_t index);
  Key key_of(py::handle key);
  std::string_view keep_text(py::object text);
  void add_leaf(std::uint32_t index, const Buffer& input, void* output);
  void plan_leaf(std::uint32_t index);
  void sort_leaves();
  std::string path_of(std::uint32_t index) const;

  void before() noexcept override;
  void after() noexcept override;

  py::handle plan_;
  bool writes_;
  bool is_blocking_;
  bool is_complete_ = true;
  std::vector<Entry> entries_;  ///< A container comes before its items.
  std::vector<std::int64_t> dimensions_;
  std::vector<py::object> texts_;
  std::vector<PlainTensor> tensors_;
  std::vector<Operand> operands_;
  std::vector<const StridedCopy*> to_pack_;
  std::vector<const StridedCopy*> to_unpack_;
  std::vector<std::pair<std::uint32_t, py::object>>
      finishers_;  ///< Each gives an entry's new value.
};

}  // namespace rankwise::python
