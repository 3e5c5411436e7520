#pragma once

#include "group/group_context.h"

namespace rankwise::group {

/// Carries out a valid all_reduce or broadcast of a tree. The ranks first compare their trees.
/// Small arrays then travel packed together, and large ones from where they lie.
void run_on_tree(const Op& op, const Signature& signature, Backend& backend, GroupContext& context);

}  // namespace rankwise::group
