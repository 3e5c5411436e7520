#pragma once

#include "group/identity.h"

namespace rankwise::group {

/// Carries out a valid scan with the backend's copying collectives. Values are always combined in
/// rank order, so the result is the same on every backend.
void run_scan(const Op& op, const Signature& signature, Backend& backend, const Identity& group);

}  // namespace rankwise::group
