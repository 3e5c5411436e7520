#include "tree.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <numeric>

#include "plain_array.h"

namespace rankwise::python {
namespace {

constexpr std::uint32_t kNoParent = ~std::uint32_t{0};

/// Folds a full product of both values. Ranks must get equal hashes whatever their Python or
/// standard library, so neither of those is asked.
std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  const auto product = __uint128_t{hash ^ 0x9e3779b97f4a7c15} * (value ^ 0xbf58476d1ce4e5b9);
  return static_cast<std::uint64_t>(product ^ product >> 64);
}

[[gnu::always_inline]] inline std::uint64_t mix(std::uint64_t hash, std::string_view text) {
  std::uint64_t word = text.size();
  if (text.size() < sizeof word) {
    for (const char letter : text) word = word << 8 | static_cast<unsigned char>(letter);
    return mix(hash, word);
  }
  hash = mix(hash, word);
  for (std::size_t at = 0; at < text.size(); at += sizeof word) {
    std::memcpy(&word, text.data() + std::min(at, text.size() - sizeof word), sizeof word);
    hash = mix(hash, word);
  }
  return hash;
}

std::string_view utf8_of(py::handle text) {
  Py_ssize_t size = 0;
  const char* const bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (bytes == nullptr) throw py::error_already_set();
  return {bytes, static_cast<std::size_t>(size)};
}

/// Raises RecursionError for a container that holds itself.
struct RecursionGuard {
  RecursionGuard() {
    if (Py_EnterRecursiveCall(" in a tree, which may hold itself") != 0)
      throw py::error_already_set();
  }
  ~RecursionGuard() { Py_LeaveRecursiveCall(); }
  RecursionGuard(const RecursionGuard&) = delete;
  RecursionGuard& operator=(const RecursionGuard&) = delete;
};

py::object tuple_like(py::handle model, const py::object& items) {
  const py::handle type = py::type::handle_of(model);
  return py::hasattr(type, "_make") ? type.attr("_make")(items) : type(items);
}

}  // namespace

Tree::Tree(py::handle root, py::handle plan, bool writes, bool is_blocking)
    : plan_(plan), writes_(writes), is_blocking_(is_blocking) {
  const std::size_t expected = py::len(root) + 1;
  entries_.reserve(expected);
  dimensions_.reserve(2 * expected);
  leaves.reserve(expected);
  visit(root, {}, kNoParent);
  if (is_complete_) sort_leaves();
}

void Tree::visit(py::handle value, Key key, std::uint32_t parent) {
  const std::uint64_t from = parent == kNoParent ? 0 : entries_[parent].path;
  const std::uint64_t path = key.text.data() == nullptr
                                 ? mix(from, key.index)
                                 : mix(from + (key.is_string ? 1 : 2), key.text);
  const auto index = static_cast<std::uint32_t>(entries_.size());
  entries_.emplace_back(value, std::move(key), path, parent);
  PyObject* const object = value.ptr();
  if (Buffer array; read_plain_array(object, writes_, array)) {
    return add_leaf(index, array, writes_ ? array.data : nullptr);
  }
  const Kind kind = PyDict_Check(object)    ? Dict
                    : PyList_Check(object)  ? List
                    : PyTuple_Check(object) ? Tuple
                    : value.is_none()       ? Nothing
                                            : Array;
  if (kind != Array) {
    entries_[index].kind = kind;
    checksum += mix(path, kind);
    if (kind != Nothing) visit_items(index);
  } else if (PlainTensor tensor; is_blocking_ && tensor.read(object)) {
    if (writes_) tensor.mark_written();
    add_leaf(index, tensor.buffer(), writes_ ? tensor.buffer().data : nullptr);
    tensors_.push_back(std::move(tensor));
  } else if (!plan_) {
    is_complete_ = false;
  } else {
    plan_leaf(index);
  }
}

void Tree::visit_items(std::uint32_t index) {
  const RecursionGuard guard;
  const py::handle container = entries_[index].value;
  if (entries_[index].kind == Dict) {
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t place = 0;
         is_complete_ && PyDict_Next(container.ptr(), &place, &key, &item) != 0;) {
      const auto held = py::reinterpret_borrow<py::object>(item);
      visit(held, key_of(key), index);
    }
    return;
  }
  // The fields of a named tuple match by their names.
  const bool may_have_fields =
      entries_[index].kind == Tuple && !PyTuple_CheckExact(container.ptr());
  const py::object fields =
      may_have_fields ? py::getattr(container, "_fields", py::none()) : py::none();
  for (Py_ssize_t place = 0; is_complete_ && place < PySequence_Fast_GET_SIZE(container.ptr());
       ++place) {
    Key key{{}, place, {}};
    if (!fields.is_none()) key = {{}, place, keep_text(fields[py::int_(place)]), true};
    visit(PySequence_Fast_GET_ITEM(container.ptr(), place), std::move(key), index);
  }
}

Tree::Key Tree::key_of(py::handle key) {
  auto held = py::reinterpret_borrow<py::object>(key);
  if (PyUnicode_Check(key.ptr())) return {std::move(held), 0, utf8_of(key), true};
  if (PyIndex_Check(key.ptr()) != 0) {
    const Py_ssize_t number = PyNumber_AsSsize_t(key.ptr(), PyExc_OverflowError);
    if (PyErr_Occurred() == nullptr) return {std::move(held), number, {}};
    PyErr_Clear();
  }
  return {std::move(held), 0, keep_text(py::repr(key))};
}

std::string_view Tree::keep_text(py::object text) {
  return utf8_of(texts_.emplace_back(std::move(text)));
}

void Tree::add_leaf(std::uint32_t index, const Buffer& input, void* output) {
  Entry& entry = entries_[index];
  entry.dtype = input.dtype;
  entry.first_dimension = static_cast<std::uint32_t>(dimensions_.size());
  std::uint64_t hash = mix(entry.path, std::bit_cast<std::uint64_t>(input.dtype));
  for (const std::int64_t length : input.shape) {
    if (length == 1) continue;
    dimensions_.push_back(length);
    hash = mix(hash, length);
    ++entry.ndim;
  }
  checksum += entry.kind == Labelled ? mix(hash, entry.label) : hash;
  leaves.push_back({input.data, output, input.count, input.dtype, index});
}

void Tree::plan_leaf(std::uint32_t index) {
  py::object planned;
  try {
    planned = plan_(entries_[index].value);
    const py::object source = planned.attr("input");
    const py::object target = planned.attr("output");
    const bool in_place = source.is(target);
    operands_.emplace_back(source, in_place && writes_);
    if (const StridedCopy* copy = operands_.back().copy()) to_pack_.push_back(copy);
    const Buffer input = operands_.back().buffer();
    if (!in_place) operands_.emplace_back(target, true);
    const Operand& result = operands_.back();
    const bool is_written = writes_ || !in_place;
    if (is_written && result.copy() != nullptr) to_unpack_.push_back(result.copy());
    if (py::object label = planned.attr("label"); !label.is_none()) {
      entries_[index].kind = Labelled;
      entries_[index].label = keep_text(std::move(label));
    }
    add_leaf(index, input, is_written ? result.buffer().data : nullptr);
    if (source.is_none()) leaves.pop_back();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_ValueError)) throw;
    error.restore();
  }
  if (PyErr_Occurred() != nullptr) {
    const py::error_already_set error;
    py::set_error(error.matches(PyExc_TypeError) ? PyExc_TypeError : PyExc_ValueError,
                  py::str("at {}: {}").format(path_of(index), error.value()));
    throw py::error_already_set();
  }
  if (py::object finish = planned.attr("finish"); !finish.is_none()) {
    finishers_.emplace_back(index, std::move(finish));
  }
}

void Tree::sort_leaves() {
  // The hashes are spread evenly, so a pass over their top bits leaves little to do.
  const int shift = 64 - std::bit_width(leaves.size() | 1);
  const auto path = [this](const Leaf& leaf) { return entries_[leaf.node].path; };
  std::vector<std::uint32_t> starts((std::size_t{1} << (64 - shift)) + 1);
  for (const Leaf& leaf : leaves) ++starts[(path(leaf) >> shift) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Leaf> sorted(leaves.size());
  for (const Leaf& leaf : leaves) sorted[starts[path(leaf) >> shift]++] = leaf;
  for (std::size_t next = 1; next < sorted.size(); ++next) {
    for (std::size_t at = next; at > 0 && path(sorted[at]) <= path(sorted[at - 1]); --at) {
      if (path(sorted[at]) == path(sorted[at - 1])) {
        throw py::value_error("two keys are both written " + path_of(sorted[at].node) +
                              ", so ranks cannot match them; use strings or integers as keys");
      }
      std::swap(sorted[at], sorted[at - 1]);
    }
  }
  leaves = std::move(sorted);
}

std::string Tree::path_of(std::uint32_t index) const {
  const auto& [object, number, text, is_string] = entries_[index].key;
  if (entries_[index].parent == kNoParent) return "x";
  const std::string key = text.data() == nullptr ? std::to_string(number) : std::string(text);
  return path_of(entries_[index].parent) + '[' + (is_string ? '\'' + key + '\'' : key) + ']';
}

std::vector<detail::Tree::Node> Tree::describe() const {
  constexpr std::array kKindNames{"", "a dict", "a list", "a tuple", "None", ""};
  std::vector<Node> nodes;
  for (std::uint32_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    std::string content =
        entry.kind == Labelled ? std::string(entry.label) : kKindNames[entry.kind];
    if (entry.kind == Array) {
      content = entry.dtype.name() + (entry.ndim == 0 ? "[1" : "[");
      for (std::uint32_t axis = 0; axis < entry.ndim; ++axis) {
        content +=
            (axis > 0 ? ", " : "") + std::to_string(dimensions_[entry.first_dimension + axis]);
      }
      content += ']';
    }
    nodes.push_back({path_of(index), std::move(content)});
  }
  return nodes;
}

void Tree::before() noexcept {
  for (const StridedCopy* copy : to_pack_) copy->pack();
}

void Tree::after() noexcept {
  for (const StridedCopy* copy : to_unpack_) copy->unpack();
}

py::object Tree::result() {
  // A finisher may make a call of its own, so all ranks run them in one order.
  std::ranges::sort(finishers_, {}, [this](const auto& each) { return entries_[each.first].path; });
  std::map<std::uint32_t, py::object, std::greater<>> changed;
  for (const auto& [index, finish] : finishers_) {
    if (py::object value = finish(); !value.is(entries_[index].value))
      changed[index] = std::move(value);
  }
  // Items come after their containers, so each container is complete when its turn comes.
  for (auto& [index, value] : changed) {
    const Entry& entry = entries_[index];
    if (entry.kind == Tuple) value = tuple_like(entry.value, value);
    if (entry.parent == kNoParent) return value;
    const Entry& parent = entries_[entry.parent];
    py::object& copy = changed[entry.parent];
    if (!copy && parent.kind == Tuple) copy = py::list(parent.value);
    if (!copy) copy = py::module_::import("copy").attr("copy")(parent.value);
    copy[entry.key.object ? entry.key.object : py::int_(entry.key.index)] = value;
  }
  return entries_.front().value;
}

}  // namespace rankwise::python
