#pragma once

#include <nccl.h>

#include <string>
#include <string_view>

#include "gpu/symbols.h"

namespace rankwise::backends::nccl {

struct Library {
  /// Loads it once, from where make_backend says. Throws Error if it is missing or too old.
  static const Library& get(std::string_view path);

  /// Returns a text such as "NCCL 2.28.9 (/usr/lib/libnccl.so.2)".
  std::string describe() const;

  /// Returns whether the result is a success, and not still in progress. Throws Error for the rest.
  bool check(ncclResult_t result) const;

  /// Older headers lack these. The last two came with version 2.29, and are null before it.
  using Shrink = ncclResult_t(ncclComm_t, int* excluded, int count, ncclComm_t* made, ncclConfig_t*,
                              int flags);
  using GetGrowId = ncclResult_t(ncclComm_t, ncclUniqueId*);
  using Grow = ncclResult_t(ncclComm_t, int size, const ncclUniqueId*, int rank, ncclComm_t* made,
                            ncclConfig_t*);

  void* library;
  GetGrowId* get_grow_id;
  Grow* grow;
  Shrink* shrink = gpu::Symbol{library, "ncclCommShrink"};
  RANKWISE_FUNCTION(ncclGetVersion);
  RANKWISE_FUNCTION(ncclGetErrorString);
  RANKWISE_FUNCTION(ncclGetLastError);
  RANKWISE_FUNCTION(ncclGetUniqueId);
  RANKWISE_FUNCTION(ncclCommInitRankConfig);
  RANKWISE_FUNCTION(ncclCommSplit);
  RANKWISE_FUNCTION(ncclCommGetAsyncError);
  RANKWISE_FUNCTION(ncclCommFinalize);
  RANKWISE_FUNCTION(ncclCommDestroy);
  RANKWISE_FUNCTION(ncclCommAbort);
  RANKWISE_FUNCTION(ncclGroupStart);
  RANKWISE_FUNCTION(ncclGroupEnd);
  RANKWISE_FUNCTION(ncclAllReduce);
  RANKWISE_FUNCTION(ncclReduce);
  RANKWISE_FUNCTION(ncclReduceScatter);
  RANKWISE_FUNCTION(ncclBroadcast);
  RANKWISE_FUNCTION(ncclAllGather);
  RANKWISE_FUNCTION(ncclSend);
  RANKWISE_FUNCTION(ncclRecv);
};

}  // namespace rankwise::backends::nccl
