#include "group/blocking_messages.h"

#include <array>

namespace rankwise::group {
namespace {

void await_transfer(GroupImpl& group, Transfer& transfer) {
  if (!transfer.done()) group.progress->wait(transfer, Deadline::never());
  if (transfer.failure()) group.context.errors.report(*transfer.failure());
}

}  // namespace

TransferPtr run_transfer(GroupImpl& group, const Op& op) {
  auto transfer = std::make_shared<Transfer>(op);
  group.progress->post({&transfer, 1}, false);
  await_transfer(group, *transfer);
  return transfer;
}

int run_message(GroupImpl& group, const Op& op) {
  if (group.progress->attempt(op)) return is_send(op) ? -1 : op.peer;
  return run_transfer(group, op)->sender();
}

int exchange_on_host(GroupImpl& group, Op send, const Op& receive) {
  if (group.progress->attempt(send)) return run_message(group, receive);
  const ConstBytes payload = bytes_of(send.input);
  std::vector<std::byte> copy;
  if (backends::overlap(payload, bytes_of(receive.output))) {
    copy.assign(payload.begin(), payload.end());
    send.input.data = copy.data();
  }
  const std::array transfers{std::make_shared<Transfer>(receive), std::make_shared<Transfer>(send)};
  group.progress->post(transfers, false);
  try {
    await_transfer(group, *transfers[1]);
  } catch (...) {
    // The group has failed, so the receive soon lets go of its buffer.
    const NoInterruptScope uninterrupted;
    group.progress->wait(*transfers[0], Deadline::never());
    throw;
  }
  await_transfer(group, *transfers[0]);
  return transfers[0]->sender();
}

}  // namespace rankwise::group
