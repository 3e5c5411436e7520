#include "group/gpu/deferred_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "group/error_messages.h"

namespace rankwise::group {
namespace {

using Words = std::span<std::uint64_t>;

std::byte* address_of(Words words) { return std::as_writable_bytes(words).data(); }

void take_least(Words words, const Signature& call, Backend& backend) {
  backend.run({.kind = OpKind::AllReduce,
               .signature = call,
               .bytes = words.size_bytes(),
               .input = address_of(words),
               .output = address_of(words),
               .arithmetic = {DType::UInt64, ReduceOp::Min}});
}

bool is_uneven(const DeferredCheckPtr& call) { return !call->outgoing.empty(); }

void require_expected_parts(const DeferredCheck& call, GroupContext& context) {
  for (std::size_t sender = 0; sender < call.expected.size(); ++sender) {
    if (call.incoming[sender] == call.expected[sender]) continue;
    const std::string why = fmt::format("whose output for it has {}", call.expected[sender]);
    context.errors
        .fail(report_wrong_part(context.client, call.signature.describe(), sender,
                                call.incoming[sender], why))
        .raise();
  }
}

/// Returns how many of the calls agree, or throws for a mismatch in the first.
std::size_t count_agreed(std::span<const DeferredCheckPtr> calls, Backend& backend) {
  DeferredCheck& first = *calls.front();
  if (is_uneven(calls.front())) {
    first.incoming.resize(first.outgoing.size());
    backend.run({.kind = OpKind::AllToAll,
                 .signature = first.signature,
                 .bytes = sizeof(std::uint64_t),
                 .input = address_of(first.outgoing),
                 .output = address_of(first.incoming)});
    return 1;
  }

  std::uint64_t count = std::ranges::find_if(calls, is_uneven) - calls.begin();
  take_least({&count, 1}, first.signature, backend);
  if (count == 1) return 1;

  Writer signatures;
  for (const auto& call : calls.first(count)) signatures.put(call->signature);
  const std::uint64_t digest = fingerprint(signatures.take());
  std::array least{digest, ~digest};
  take_least(least, first.signature, backend);
  // If any differ, the calls are compared one by one until the differing one comes first.
  return least[0] == ~least[1] ? count : 1;
}

}  // namespace

std::size_t compare_batch(std::span<const DeferredCheckPtr> calls, std::uint64_t number,
                          Backend& backend, GroupContext& context) try {
  context.errors.require_healthy();
  for (const DeferredCheckPtr& call : calls) {
    call->number = number++;
    call->signature.sequence = static_cast<std::uint32_t>(call->number);
    context.recorder.begin(call->number, call->signature, call->made);
  }
  context.collective_timeout = calls.front()->timeout;
  const std::size_t count = count_agreed(calls, backend);
  require_expected_parts(*calls.front(), context);
  for (const DeferredCheckPtr& call : calls.first(count)) call->agreed = true;
  return count;
} catch (...) {
  context.errors.abort("could not compare a call: " + Failure::current().message);
  for (const DeferredCheckPtr& call : calls) context.recorder.end(call->number, CallRecord::Failed);
  return calls.size();
}

}  // namespace rankwise::group
