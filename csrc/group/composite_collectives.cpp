#include "group/composite_collectives.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "backends/interface/scratch.h"
#include "group/error_messages.h"
#include "group/scan.h"
#include "group/tree_collectives.h"

namespace rankwise::group {
namespace {

using enum OpKind;

/// Runs a call whose parts are of one length.
void run_even(Collective& call, Backend& backend, const Identity& group) {
  if (!call.overlaps_badly(group.rank, group.size())) return backend.run(call);
  const std::vector<std::byte> copy(call.input, call.input + call.input_bytes(group.size()));
  call.input = copy.data();
  backend.run(call);
}

void reduce_terms(const Op& op, const Signature& signature, Backend& backend,
                  const Identity& group) {
  thread_local backends::Scratch scratch;
  thread_local std::vector<const std::byte*> sources;
  const Collective call = Collective::of(op, signature, group.size());
  const bool receives = call.is_receiver(group.rank);
  const std::size_t bytes = call.bytes * group.size();
  std::byte* const terms = receives && op.inbox != nullptr
                               ? static_cast<std::byte*>(op.inbox->allocate(0, bytes))
                               : scratch.reserve(bytes);
  backend.run({AllGather, signature, 0, call.bytes, call.input, terms});
  if (!receives) return;
  sources.clear();
  for (std::size_t at = 0; at < bytes; at += call.bytes) sources.push_back(terms + at);
  call.arithmetic.apply(sources, {call.output, call.bytes});
}

/// A collective whose ranks must first learn the sizes of each other's parts.
class UnevenCollective {
 public:
  UnevenCollective(const Op& op, const Signature& signature, Backend& backend,
                   GroupContext& context)
      : op_(op),
        signature_(signature),
        backend_(backend),
        context_(context),
        rank_(context.identity().rank),
        size_(context.identity().size()),
        root_(static_cast<int>(signature.root)) {}

  void run() const {
    switch (op_.kind) {
      case AllGatherV:
      case AllGatherObject:
        return gather_uneven(AllGather);
      case GatherV:
      case GatherObject:
        return gather_uneven(Gather);
      case BroadcastObject:
        return broadcast_uneven(0);
      case AllToAllV:
        return scatter_uneven(AllToAll);
      case LabelledScatterV:
        broadcast_uneven(1);
        [[fallthrough]];
      case ScatterV:
      case ScatterObject:
        return scatter_uneven(Scatter);
      default:
        return scatter_labelled();
    }
  }

 private:
  /// What a rank says before a labelled scatter.
  struct Expectation {
    std::uint64_t count = 0;
    DType dtype;
    std::uint32_t known = 0;
    std::uint32_t label_bytes = 0;
  };

  /// A part's length, and that of its sender's longest.
  struct Length {
    std::uint64_t bytes = 0;
    std::uint64_t longest = 0;
  };

  void even(OpKind kind, const void* input, void* output, std::size_t bytes) const {
    Collective call = Collective::of(op_, signature_, size_);
    call.kind = kind;
    call.bytes = bytes;
    call.input = static_cast<const std::byte*>(input);
    call.output = static_cast<std::byte*>(output);
    run_even(call, backend_, context_.identity());
  }

  /// A part that would be overwritten before it has left is sent from a copy.
  void uneven(OpKind kind, std::span<ConstBytes> sends, std::span<const Bytes> receives,
              std::size_t longest) const {
    std::vector<std::vector<std::byte>> copies;
    const bool gathers = kind == AllGather || kind == Gather;
    for (ConstBytes& sent : sends) {
      if (gathers && sent.data() == receives[rank_].data()) continue;
      const auto overwrites = [&](Bytes room) { return backends::overlap(sent, room); };
      if (std::ranges::any_of(receives, overwrites)) {
        sent = copies.emplace_back(sent.begin(), sent.end());
      }
    }
    backend_.run(
        {kind, signature_, root_, longest, nullptr, nullptr, sends.data(), receives.data()});
  }

  Bytes allocate(int index, int sender, std::size_t bytes) const {
    try {
      return {static_cast<std::byte*>(op_.inbox->allocate(index, bytes)), bytes};
    } catch (const MismatchError& error) {
      const std::string call = signature_.describe();
      context_.errors.fail(report_wrong_part(context_.client, call, sender, bytes, error.what()))
          .raise();
    }
  }

  void gather_uneven(OpKind kind) const {
    ConstBytes mine = bytes_of(op_.input);
    const std::uint64_t length = mine.size();
    std::vector<std::uint64_t> lengths(size_);
    even(AllGather, &length, lengths.data(), sizeof length);
    std::vector<Bytes> receives(size_);
    for (int rank = 0; rank < size_ && (kind == AllGather || rank_ == root_); ++rank) {
      receives[rank] = allocate(rank, rank, lengths[rank]);
    }
    uneven(kind, {&mine, 1}, receives, std::ranges::max(lengths));
  }

  void broadcast_uneven(int part) const {
    std::uint64_t length = op_.input.bytes();
    even(Broadcast, &length, &length, sizeof length);
    even(Broadcast, op_.input.data, allocate(part, root_, length).data(), length);
  }

  void scatter_uneven(OpKind kind) const {
    std::vector<ConstBytes> sends(size_);
    std::vector<Length> outgoing(size_);
    if (kind == AllToAll || rank_ == root_) {
      std::ranges::transform(op_.parts, sends.begin(), bytes_of);
      const std::size_t longest = std::ranges::max(sends, {}, &ConstBytes::size).size();
      for (int rank = 0; rank < size_; ++rank) outgoing[rank] = {sends[rank].size(), longest};
    }
    std::vector<Length> incoming(kind == AllToAll ? size_ : 1);
    even(kind, outgoing.data(), incoming.data(), sizeof(Length));
    std::vector<Bytes> receives(incoming.size());
    for (int i = 0; i < std::ssize(incoming); ++i) {
      receives[i] = allocate(i, kind == AllToAll ? i : root_, incoming[i].bytes);
    }
    uneven(kind, sends, receives, std::ranges::max(incoming, {}, &Length::longest).longest);
  }

  void scatter_labelled() const {
    const bool has_output = op_.output.data != nullptr;
    Expectation mine{op_.output.count, op_.output.dtype, has_output};
    ConstBytes label;
    if (rank_ == root_) {
      label = bytes_of(op_.parts[0]);
      mine = {op_.input.count / size_, op_.input.dtype, 1,
              static_cast<std::uint32_t>(label.size())};
    }
    std::vector<Expectation> everyone(size_);
    even(AllGather, &mine, everyone.data(), sizeof mine);

    // A rank that takes whatever comes agrees with the source.
    const Expectation& source = everyone[root_];
    std::vector<Signature> calls(size_, signature_);
    for (int rank = 0; rank < size_; ++rank) {
      const Expectation& expected = everyone[rank].known != 0 ? everyone[rank] : source;
      calls[rank].kind = static_cast<std::uint32_t>(Scatter);
      calls[rank].count = expected.count;
      calls[rank].dtype = expected.dtype;
      calls[rank].shape = 0;  // The first step has compared the shapes.
    }
    context_.compare(calls);

    even(Broadcast, label.data(), allocate(0, root_, source.label_bytes).data(),
         source.label_bytes);
    const std::size_t bytes = source.count * source.dtype.size();
    even(Scatter, op_.input.data, has_output ? op_.output.data : allocate(1, root_, bytes).data(),
         bytes);
  }

  const Op& op_;
  const Signature& signature_;
  Backend& backend_;
  GroupContext& context_;
  int rank_;
  int size_;
  int root_;
};

}  // namespace

void run_composite(const Op& op, const Signature& signature, Backend& backend,
                   GroupContext& context) {
  if (op.staging != nullptr) op.staging->before();
  if (gathers_terms(op, signature)) {
    reduce_terms(op, signature, backend, context.identity());
  } else if (op.kind <= AllToAll) {
    Collective call = Collective::of(op, signature, context.identity().size());
    run_even(call, backend, context.identity());
  } else if (op.kind == Scan || op.kind == ExclusiveScan) {
    run_scan(op, signature, backend, context.identity());
  } else if (op.kind == AllReduceTree || op.kind == BroadcastTree) {
    run_on_tree(op, signature, backend, context);
  } else {
    UnevenCollective(op, signature, backend, context).run();
  }
  if (op.staging != nullptr) op.staging->after();
}

}  // namespace rankwise::group
