#pragma once

#include "backends/interface/backend.h"
#include "group/health.h"

namespace rankwise::group {

/// Carries out a valid collective whose turn it is, as one or more calls of the backend. The
/// uneven ones exchange their sizes first, under the same signature.
void dispatch(const Op& op, const backends::Signature& signature, backends::Backend& backend,
              Health& health);

}  // namespace rankwise::group
