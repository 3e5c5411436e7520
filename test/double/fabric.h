#pragma once

#include <atomic>
#include <cstddef>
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

  /// These return false if a peer has gone, or once `aborted` is set.
  bool connect(const std::string& name, int rank, int size);
  /// As between GPUs, a send does not finish before its receive has started.
  bool transfer(std::vector<Move> moves);

  void close();

  std::atomic<bool> aborted{false};

 private:
  std::vector<int> outgoing_;
  std::vector<int> incoming_;
};

}  // namespace fake
