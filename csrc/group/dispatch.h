#pragma once

#include "backends/interface/backend.h"
#include "group/error_state.h"

namespace rankwise::group {

/// A valid collective from Broadcast to AllToAll, as a backend takes it.
inline backends::Collective as_collective(const Op& op, const backends::Signature& signature,
                                          int size) {
  return {.kind = op.kind,
          .signature = signature,
          .root = static_cast<int>(signature.root),
          .bytes = signature.count * signature.dtype.size(),
          .input = static_cast<const std::byte*>(op.input.data),
          .output = static_cast<std::byte*>(op.output.data),
          .arithmetic = {signature.dtype, op.reduce_op, size}};
}

/// Carries out a valid collective whose turn it is, as one or more calls of the backend. The
/// uneven ones exchange their sizes first, under the same signature.
void dispatch(const Op& op, const backends::Signature& signature, backends::Backend& backend,
              Health& health);

}  // namespace rankwise::group
