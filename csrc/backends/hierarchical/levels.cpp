#include "backends/hierarchical/levels.h"

#include "backends/hierarchical/subset.h"

namespace rankwise::backends::hierarchical {

void Levels::inside(const Collective& step) {
  try {
    inside_.run(step);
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
      report(step.signature, differ.calls);
    }
  }
}

void Levels::between(const Collective& step) {
  try {
    if (between_ != nullptr) between_->run(step);
  } catch (const Subset::Differ&) {
    report(step.signature, std::vector(layout_.neighbours().size(), step.signature));
  }
}

void Levels::report(const Signature& call, const std::vector<Signature>& here) {
  std::vector<std::vector<Signature>> by_host(layout_.hosts());
  std::vector<Bytes> receives;
  std::size_t longest = 0;
  for (int host = 0; host < layout_.hosts(); ++host) {
    by_host[host].resize(layout_.members(host).size());
    receives.push_back(std::as_writable_bytes(std::span(by_host[host])));
    longest = std::max(longest, receives.back().size());
  }
  const ConstBytes mine = std::as_bytes(std::span(here));
  const Signature common{.dtype = {}, .sequence = call.sequence};
  between_->run({OpKind::AllGather, common, 0, longest, nullptr, nullptr, &mine, receives.data()});

  std::vector<Signature> calls(layout_.size());
  for (int rank = 0; rank < layout_.size(); ++rank) {
    calls[rank] = by_host[layout_.host_of(rank)][layout_.index_of(rank)];
  }
  monitor_.mismatch(calls);
  __builtin_unreachable();
}

}  // namespace rankwise::backends::hierarchical
