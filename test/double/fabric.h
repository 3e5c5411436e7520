#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace fake {

/// Connects the ranks of a pretended communicator, be they threads or processes.
class Fabric {
 public:
  struct Move {
    bool sends;
    int peer;
    std::span<std::byte> bytes;
    bool cleared = false;  ///< Whether the receiver has said that it is ready.
  };

  explicit Fabric(std::shared_ptr<const std::atomic<bool>> aborted)
      : aborted_(std::move(aborted)) {}

  /// These return false if a peer has gone, or once the flag is set.
  bool connect(const std::string& name, int rank, int size);
  /// As between GPUs, a send does not finish before its receive has started.
  bool transfer(std::vector<Move> moves);

  /// Leaves a note with every peer, and says whether a peer has left one. A Fabric that has notes
  /// has no transfers.
  void leave_note();
  bool has_note() const;

  void close();

 private:
  std::shared_ptr<const std::atomic<bool>> aborted_;
  std::vector<int> outgoing_;
  std::vector<int> incoming_;
};

}  // namespace fake
