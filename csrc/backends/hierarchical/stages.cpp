#include "backends/hierarchical/stages.h"

namespace rankwise::backends::hierarchical {

void Stages::intra_host(const Collective& step) {
  try {
    intra_host_.run(step);
    unequal_ = host_.take_unequal();
  } catch (const SubgroupAdapter::Mismatch& mismatch) {
    if (inter_host_ == nullptr) {
      // The leader never comes to this step. It fails the group instead.
      for (;;) intra_host_.run({OpKind::Barrier, step.signature});
    }
    // No other leader has this signature, so they all go on to the report.
    Signature unique = step.signature;
    unique.dtype = DType::named("a mismatch", layout_.host() + 1);
    try {
      inter_host_->run({OpKind::Barrier, unique});
    } catch (const SubgroupAdapter::Mismatch&) {
      report(mismatch.calls);
    }
  }
}

void Stages::inter_host(const Collective& step) {
  if (inter_host_ == nullptr) return;
  // The leader's array may be flat where another rank's has a shape.
  Signature merged = step.signature;
  for (const Signature& call : unequal_) merged.merge(call);
  try {
    inter_host_->run({step.kind, merged, step.root, step.bytes, step.input, step.output, step.sends,
                      step.receives, step.arithmetic});
  } catch (const SubgroupAdapter::Mismatch&) {
    if (unequal_.empty()) unequal_.assign(layout_.local_ranks().size(), step.signature);
    report(unequal_);
  }
}

void Stages::report(const std::vector<Signature>& here) {
  std::vector<std::vector<Signature>> by_host(layout_.hosts());
  std::vector<Bytes> receives;
  std::size_t longest = 0;
  for (int host = 0; host < layout_.hosts(); ++host) {
    by_host[host].resize(layout_.members(host).size());
    receives.push_back(std::as_writable_bytes(std::span(by_host[host])));
    longest = std::max(longest, receives.back().size());
  }
  const ConstBytes mine = std::as_bytes(std::span(here));
  // After a refusal the ranks differ even in their calls' numbers, so this step has none.
  const Signature common{.dtype = {}, .kind = Signature::kSetUp};
  inter_host_->run(
      {OpKind::AllGather, common, 0, longest, nullptr, nullptr, &mine, receives.data()});

  std::vector<Signature> calls(layout_.size());
  for (int rank = 0; rank < layout_.size(); ++rank) {
    calls[rank] = by_host[layout_.host_of(rank)][layout_.index_of(rank)];
  }
  monitor_.compare(calls);
  __builtin_unreachable();
}

}  // namespace rankwise::backends::hierarchical
