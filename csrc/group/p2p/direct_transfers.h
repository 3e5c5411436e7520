#pragma once

#include <list>
#include <utility>
#include <vector>

#include "group/p2p/transfer.h"

namespace rankwise::group {

/// The long messages to or from one peer that the channel moves without packets.
class DirectTransfers {
 public:
  DirectTransfers() = default;
  DirectTransfers(DirectTransfers&&) = default;

  /// Returns false, and adds nothing, if `direct` is null.
  bool add(const TransferPtr& transfer, std::size_t size,
           std::unique_ptr<backends::DirectTransfer> direct) {
    if (!direct) return false;
    entries_.push_back({transfer, size, std::move(direct)});
    return true;
  }

  /// Adds those that have succeeded to `finished`. Returns whether any bytes have moved.
  bool advance(std::vector<TransferPtr>& finished) {
    bool moved = false;
    for (; !entries_.empty(); entries_.pop_front()) {
      Entry& oldest = entries_.front();
      const std::size_t bytes = oldest.direct->poll();
      moved |= std::exchange(oldest.transfer->moved, bytes) != bytes;
      if (bytes < oldest.size) break;
      finished.push_back(oldest.transfer);
    }
    return moved;
  }

  bool empty() const { return entries_.empty(); }
  void list(std::vector<TransferPtr>& into) const {
    for (const Entry& entry : entries_) into.push_back(entry.transfer);
  }
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    TransferPtr transfer;
    std::size_t size;
    std::unique_ptr<backends::DirectTransfer> direct;
  };

  std::list<Entry> entries_;
};

}  // namespace rankwise::group
