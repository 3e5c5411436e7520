#include "base/failure.h"
#include "c_api/boundary.h"

namespace rankwise::c_api {
namespace {

thread_local Failure last_failure;

static_assert(RW_ERROR == Failure::Other + 1 && RW_MISMATCH == Failure::Mismatch + 1 &&
              RW_PEER_LOST == Failure::PeerLost + 1 && RW_TIMEOUT == Failure::Timeout + 1 &&
              RW_ABORTED == Failure::Aborted + 1 && RW_RENDEZVOUS == Failure::Rendezvous + 1 &&
              RW_BAD_ARGUMENT == Failure::BadArgument + 1);

}  // namespace

rw_status record_failure() noexcept {
  try {
    last_failure = Failure::current();
  } catch (const std::bad_alloc&) {
    last_failure = {Failure::Other, "out of memory"};  // A text this short is not allocated.
  }
  return static_cast<rw_status>(last_failure.kind + 1);
}

}  // namespace rankwise::c_api

const char* rw_error_message() { return rankwise::c_api::last_failure.message.c_str(); }

int rw_error_ranks(const int** ranks) {
  const std::vector<int>& at_fault = rankwise::c_api::last_failure.ranks;
  if (ranks != nullptr) *ranks = at_fault.data();
  return static_cast<int>(at_fault.size());
}
