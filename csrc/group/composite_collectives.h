#pragma once

#include "backends/interface/backend.h"
#include "group/group_context.h"

namespace rankwise::group {

/// A Python integer travels as one int64, and its sums and products must not overflow. Every rank
/// decides this by the signature, because another rank may give an array for the same call.
inline bool gathers_terms(const Op& op, const backends::Signature& signature) {
  return signature.count == 1 && (op.kind == OpKind::AllReduce || op.kind == OpKind::Reduce) &&
         (signature.dtype == DType::Int64 || signature.dtype == DType::Bool) &&
         (op.reduce_op == ReduceOp::Sum || op.reduce_op == ReduceOp::Prod);
}

/// Whether a valid collective needs more than one plain call of the backend.
inline bool is_composite(const Op& op, const backends::Signature& signature) {
  return op.staging != nullptr || op.kind > OpKind::AllToAll || gathers_terms(op, signature);
}

/// Carries out such a collective, or one whose buffers overlap. The uneven collectives exchange
/// their sizes first, under the same signature.
void run_composite(const Op& op, const backends::Signature& signature, backends::Backend& backend,
                   GroupContext& context);

}  // namespace rankwise::group
