#pragma once

// The secret of the launcher's jobs. Not API.

#include <string>
#include <string_view>

#include "rankwise/export.h"

namespace rankwise::detail {

/// Returns a token for the job with that name, which follows from RANKWISE_TOKEN or the key file.
RANKWISE_API std::string derive_token(std::string_view job);

}  // namespace rankwise::detail
