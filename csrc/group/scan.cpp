#include "group/scan.h"

#include <cstring>
#include <vector>

#include "backends/interface/scratch.h"
#include "kernels/identity_element.h"

namespace rankwise::group {
namespace {

/// Up to this total, every rank gathers all the inputs, which takes one step instead of two.
constexpr std::size_t kMostGatheredBytes = std::size_t{32} << 10;
/// A longer scan goes through the arrays in chunks of about this size.
constexpr std::size_t kScanChunkBytes = std::size_t{1} << 20;

class ScanCollective {
 public:
  ScanCollective(const Op& op, const Signature& signature, Backend& backend, const Identity& group)
      : op_(op),
        signature_(signature),
        backend_(backend),
        rank_(group.rank),
        size_(group.size()),
        own_terms_(op.kind == OpKind::Scan ? 1 : 0) {}

  /// An Inbox gets every rank's input, as in a reduction of one integer.
  void gather_and_combine(std::size_t bytes) const {
    std::byte* const terms = op_.inbox != nullptr
                                 ? static_cast<std::byte*>(op_.inbox->allocate(0, bytes * size_))
                                 : scratch().reserve(bytes * size_);
    backend_.run({OpKind::AllGather, signature_, 0, bytes,
                  static_cast<const std::byte*>(op_.input.data), terms});
    combine(terms, rank_ + own_terms_, {static_cast<std::byte*>(op_.output.data), bytes});
  }

  /// Rank r gets the r-th slice of each rank's chunk, computes that slice of all ranks' results,
  /// and sends those back.
  void exchange_slices(ConstBytes input, Bytes output) const {
    const std::size_t slice = std::max<std::size_t>(kScanChunkBytes / size_ / 64, 64) * 64;
    const std::size_t chunk = slice * size_;
    std::byte* const terms = scratch().reserve(2 * chunk);
    std::byte* const results = terms + chunk;
    std::vector<ConstBytes> sends(size_);
    std::vector<Bytes> receives(size_);
    for (std::size_t at = 0; at < input.size(); at += chunk) {
      const std::size_t longest = std::min(slice, (input.size() - at) / size_ / 64 * 64 + 64);
      const auto slice_of = [&](auto whole, int rank) {
        return backends::window(backends::window(whole, at, chunk), rank * longest, longest);
      };
      const std::size_t mine = slice_of(input, rank_).size();
      const Collective exchange{OpKind::AllToAll, signature_,     0, longest, nullptr, nullptr,
                                sends.data(),     receives.data()};
      for (int rank = 0; rank < size_; ++rank) {
        sends[rank] = slice_of(input, rank);
        receives[rank] = {terms + rank * mine, mine};
      }
      backend_.run(exchange);
      combine_for_all(terms, results, mine);
      for (int rank = 0; rank < size_; ++rank) {
        sends[rank] = {results + rank * mine, mine};
        receives[rank] = slice_of(output, rank);
      }
      backend_.run(exchange);
    }
  }

 private:
  static backends::Scratch& scratch() {
    thread_local backends::Scratch memory;
    return memory;
  }

  /// Reduces the first `count` of the terms, which lie one after another, each as long as `result`.
  void combine(const std::byte* terms, int count, Bytes result) const {
    if (result.empty()) return;
    if (count == 0) return kernels::fill_with_identity(signature_.dtype, op_.reduce_op, result);
    thread_local std::vector<const std::byte*> sources;
    sources.clear();
    for (int i = 0; i < count; ++i) sources.push_back(terms + i * result.size());
    kernels::Arithmetic{signature_.dtype, op_.reduce_op, count}.apply(sources, result);
  }

  void combine_for_all(const std::byte* terms, std::byte* results, std::size_t bytes) const {
    const kernels::Arithmetic arithmetic{signature_.dtype, op_.reduce_op};
    // A result that has been divided or rounded to 16 bits cannot be the start of the next one.
    const bool builds_on_last = op_.reduce_op != ReduceOp::Avg && !arithmetic.loses_bits();
    for (int rank = 0; rank < size_ && bytes > 0; ++rank) {
      const int count = rank + own_terms_;
      const Bytes result{results + rank * bytes, bytes};
      if (builds_on_last && count > 2) {
        const std::byte* const pair[] = {result.data() - bytes, terms + (count - 1) * bytes};
        arithmetic.apply(pair, result);
      } else {
        combine(terms, count, result);
      }
    }
  }

  const Op& op_;
  const Signature& signature_;
  Backend& backend_;
  int rank_;
  int size_;
  int own_terms_;  ///< 1 if a rank's own input counts, else 0.
};

}  // namespace

void run_scan(const Op& op, const Signature& signature, Backend& backend, const Identity& group) {
  const ScanCollective scan(op, signature, backend, group);
  const std::size_t bytes = op.input.bytes();
  if (op.input.count <= 1 || bytes * group.size() <= kMostGatheredBytes) {
    return scan.gather_and_combine(bytes);
  }
  ConstBytes input = bytes_of(op.input);
  const Bytes output{static_cast<std::byte*>(op.output.data), bytes};
  std::vector<std::byte> copy;
  if (input.data() != output.data() && backends::overlap(input, output)) {
    copy.assign(input.begin(), input.end());
    input = copy;
  }
  scan.exchange_slices(input, output);
}

}  // namespace rankwise::group
