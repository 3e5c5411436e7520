#pragma once

// The whole public API.

#include "rankwise/buffer.h"
#include "rankwise/error.h"
#include "rankwise/examine.h"
#include "rankwise/group.h"
#include "rankwise/mesh.h"
#include "rankwise/op.h"
#include "rankwise/rpc.h"
#include "rankwise/runtime.h"
#include "rankwise/status.h"
#include "rankwise/store.h"
#include "rankwise/work.h"
#include "rankwise/world.h"
