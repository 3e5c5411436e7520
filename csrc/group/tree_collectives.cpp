#include "group/tree_collectives.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "group/error_messages.h"
#include "rankwise/detail/tree.h"

namespace rankwise::group {
namespace {

using detail::Tree;

/// From this size on, a step of its own costs an array less than being copied twice.
constexpr std::size_t kLargeLeafBytes = std::size_t{64} << 10;

bool is_large(const Tree::Leaf& leaf) { return leaf.bytes() >= kLargeLeafBytes; }

class TreeCollective {
 public:
  TreeCollective(const Op& op, const Signature& signature, Backend& backend, GroupContext& context)
      : op_(op),
        tree_(*op.tree),
        signature_(signature),
        backend_(backend),
        context_(context),
        size_(context.identity().size()),
        reduces_(op.kind == OpKind::AllReduceTree),
        sends_(reduces_ || op.peer == context.identity().rank) {}

  /// The same array may stand at several paths, as tied weights do. So every input is read before
  /// any output that could overlap it is written.
  void run() {
    pack();
    compare();
    run_large_leaves();
    for (std::size_t index = 0, at = 0; index < ends_.size(); at = ends_[index++]) {
      if (ends_[index] == at) continue;
      step(static_cast<DType::Code>(index), &packed_[at], &packed_[at], ends_[index] - at);
    }
    for_each_small_leaf([&](const Tree::Leaf& leaf, const std::byte* place) {
      if (leaf.output != nullptr) std::memcpy(leaf.output, place, leaf.bytes());
    });
  }

 private:
  /// The packed leaves form a segment for each dtype, or a single one in a broadcast.
  std::size_t segment_of(const Tree::Leaf& leaf) const {
    return reduces_ ? leaf.dtype.code() : DType::Code{};
  }

  template <class Visit>
  void for_each_small_leaf(Visit visit) const {
    auto next = ends_;
    for (const Tree::Leaf& leaf : tree_.leaves) {
      if (is_large(leaf) || leaf.count == 0) continue;
      visit(leaf, &packed_[next[segment_of(leaf)] -= leaf.bytes()]);
    }
  }

  void pack() {
    for (const Tree::Leaf& leaf : tree_.leaves) {
      is_large(leaf) ? large_.push_back(leaf) : void(ends_[segment_of(leaf)] += leaf.bytes());
    }
    for (std::size_t index = 1; index < ends_.size(); ++index) ends_[index] += ends_[index - 1];
    packed_ = std::make_unique_for_overwrite<std::byte[]>(ends_.back());
    if (!sends_) return;
    for_each_small_leaf([](const Tree::Leaf& leaf, std::byte* place) {
      std::memcpy(place, leaf.input, leaf.bytes());
    });
  }

  std::vector<std::uint64_t> gather(std::uint64_t mine) const {
    std::vector<std::uint64_t> all(size_);
    backend_.run({OpKind::AllGather, signature_, 0, sizeof mine,
                  reinterpret_cast<const std::byte*>(&mine),
                  reinterpret_cast<std::byte*>(all.data())});
    return all;
  }

  void compare() const {
    if (std::ranges::count(gather(tree_.checksum), tree_.checksum) == size_) return;
    Writer out;
    for (const auto& [path, content] : tree_.describe()) out.put(path, content);
    const std::string mine = out.take();
    const std::vector<std::uint64_t> lengths = gather(mine.size());
    std::vector<std::string> texts(size_);
    std::vector<Bytes> receives(size_);
    for (int rank = 0; rank < size_; ++rank) {
      texts[rank].resize(lengths[rank]);
      receives[rank] = std::as_writable_bytes(std::span(texts[rank]));
    }
    const ConstBytes sent = std::as_bytes(std::span(mine));
    backend_.run({OpKind::AllGather, signature_, 0, std::ranges::max(lengths), nullptr, nullptr,
                  &sent, receives.data()});
    std::vector<std::vector<Tree::Node>> trees(size_);
    for (int rank = 0; rank < size_; ++rank) {
      for (Reader in(texts[rank]); !in.rest().empty();) {
        Tree::Node& node = trees[rank].emplace_back();
        in.read(node.path, node.content);
      }
    }
    context_.errors.fail(report_mismatch(context_.client, signature_, trees)).raise();
  }

  /// Returns copies of those inputs that the step of another large leaf would overwrite.
  std::vector<std::vector<std::byte>> copy_shared_inputs() {
    const auto input_of = [](const Tree::Leaf* leaf) {
      return ConstBytes{static_cast<const std::byte*>(leaf->input), leaf->bytes()};
    };
    std::vector<Tree::Leaf*> by_address;
    for (Tree::Leaf& leaf : large_) by_address.push_back(&leaf);
    std::ranges::sort(by_address, std::less<>(), &Tree::Leaf::input);
    std::vector<bool> is_shared(by_address.size());
    for (std::size_t i = 0; i < by_address.size(); ++i) {
      for (std::size_t next = i + 1;
           next < by_address.size() &&
           backends::overlap(input_of(by_address[i]), input_of(by_address[next]));
           ++next) {
        is_shared[i] = is_shared[next] = true;
      }
    }
    std::vector<std::vector<std::byte>> copies;
    for (std::size_t i = 0; i < by_address.size(); ++i) {
      if (!is_shared[i]) continue;
      const ConstBytes input = input_of(by_address[i]);
      by_address[i]->input = copies.emplace_back(input.begin(), input.end()).data();
    }
    return copies;
  }

  void run_large_leaves() {
    std::vector<std::vector<std::byte>> copies;
    if (reduces_) copies = copy_shared_inputs();
    for (const Tree::Leaf& leaf : large_) {
      // A broadcast in place does not write to its source.
      void* const output = leaf.output != nullptr ? leaf.output : const_cast<void*>(leaf.input);
      step(leaf.dtype, leaf.input, output, leaf.bytes());
    }
  }

  void step(DType dtype, const void* input, void* output, std::size_t bytes) const {
    backend_.run({.kind = reduces_ ? OpKind::AllReduce : OpKind::Broadcast,
                  .signature = signature_,
                  .root = static_cast<int>(signature_.root),
                  .bytes = bytes,
                  .input = static_cast<const std::byte*>(input),
                  .output = static_cast<std::byte*>(output),
                  .arithmetic = {dtype, op_.reduce_op, size_}});
  }

  const Op& op_;
  const Tree& tree_;
  const Signature& signature_;
  Backend& backend_;
  GroupContext& context_;
  int size_;
  bool reduces_;
  bool sends_;
  std::vector<Tree::Leaf> large_;
  std::array<std::size_t, DType::Opaque> ends_{};  ///< Where each segment of `packed_` ends.
  std::unique_ptr<std::byte[]> packed_;
};

}  // namespace

void run_on_tree(const Op& op, const Signature& signature, Backend& backend,
                 GroupContext& context) {
  TreeCollective(op, signature, backend, context).run();
}

}  // namespace rankwise::group
