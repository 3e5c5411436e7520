#pragma once

#include <nccl.h>

#include <optional>

#include "backends/interface/collective.h"

namespace rankwise::backends::nccl {

/// A reduction in NCCL's terms.
struct Reduction {
  ncclDataType_t type;
  std::size_t type_bytes;
  ncclRedOp_t op;
};

/// Returns nothing if NCCL cannot compute it.
std::optional<Reduction> translate(const Arithmetic& arithmetic);

}  // namespace rankwise::backends::nccl
