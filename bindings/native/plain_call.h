#pragma once

#include <rankwise/op.h>

#include <array>
#include <cstdint>

#include "gil.h"

namespace rankwise::python {

enum Role : std::uint8_t { kSelf, kX, kOut, kOp, kSrc, kDst, kTag, kAsync, kRoles };

/// A call's arguments by role. Null means that the caller has left one out.
using Arguments = std::array<PyObject*, kRoles>;

/// Makes a blocking call if its arguments are plain, and returns a new reference to its result.
/// Otherwise it returns null, and has made no call.
PyObject* run_if_plain(OpKind kind, Arguments& arguments);
/// The same for a sendrecv that has both its peers. It ignores `kind`.
PyObject* sendrecv_if_plain(OpKind kind, Arguments& arguments);

}  // namespace rankwise::python
