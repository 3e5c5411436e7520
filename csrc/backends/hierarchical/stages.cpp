#include "backends/hierarchical/stages.h"

namespace rankwise::backends::hierarchical {

void Levels::inside(const Collective& step) {
  try {
    inside_.run(step);
    unequal_ = host_.take_unequal();
  } catch (const Subset::Differ& differ) {
    if (between_ == nullptr) {
      // The leader never comes to this step. It fails the group instead.
      for (;;) inside_.run({OpKind::Barrier, step.signature});
    }
    // No other leader has this signature, so they all go on to the report.
    Signature unique = step.signature;
    unique.dtype = DType::named("a mismatch", layout_.host() + 1);
    try {
      between_->run({OpKind::Barrier, unique});
    } catch (const Subset::Differ&) {
      report(differ.calls);
    }
  }
}

void Levels::between(const Collective& step) {
  if (between_ == nullptr) return;
  // The leader's array may be flat where another rank's has a shape.
  Signature merged = step.signature;
  for (const Signature& call : unequal_) merged.merge(call);
  try {
    between_->run({step.kind, merged, step.root, step.bytes, step.input, step.output, step.sends,
                   step.receives, step.arithmetic});
  } catch (const Subset::Differ&) {
    if (unequal_.empty()) unequal_.assign(layout_.neighbours().size(), step.signature);
    report(unequal_);
  }
}

void Levels::report(const std::vector<Signature>& here) {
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
  between_->run({OpKind::AllGather, common, 0, longest, nullptr, nullptr, &mine, receives.data()});

  std::vector<Signature> calls(layout_.size());
  for (int rank = 0; rank < layout_.size(); ++rank) {
    calls[rank] = by_host[layout_.host_of(rank)][layout_.index_of(rank)];
  }
  monitor_.compare(calls);
  __builtin_unreachable();
}

}  // namespace rankwise::backends::hierarchical
