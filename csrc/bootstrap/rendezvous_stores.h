#pragma once

#include <memory>
#include <string>

#include "base/deadline.h"
#include "net/socket.h"
#include "rankwise/store.h"

namespace rankwise::bootstrap {

inline constexpr std::size_t kMaxNoteBytes = 4096;

/// A place that a job's ranks can find, where rank 0 leaves a note that says where its store is.
class Board {
 public:
  virtual ~Board() = default;

  /// Empty if there is no note. It may wait for one, until the deadline.
  virtual std::string read(const Deadline& deadline) = 0;

  /// Puts up `note` if the present one is `expected`. Returns the one that is up afterwards.
  virtual std::string replace(const std::string& expected, const std::string& note) = 0;

  virtual void clear() = 0;

  /// Where the board's other users can reach this host.
  virtual std::string local_address() const = 0;
};

/// A key in a store of the caller's.
std::unique_ptr<Board> store_board(std::shared_ptr<Store> store);

/// A key in the store of torchrun's agent. Null if no such store answers there.
std::unique_ptr<Board> agent_board(const net::Endpoint& agent, const Deadline& deadline);

/// An abstract Unix socket, for the processes of one user on one host. It leaves nothing behind.
std::unique_ptr<Board> host_board(const std::string& job);

}  // namespace rankwise::bootstrap
