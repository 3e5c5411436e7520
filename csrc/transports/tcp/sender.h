#pragma once

#include <array>
#include <deque>
#include <vector>

#include "transports/tcp/framing.h"
#include "transports/tcp/stream.h"

namespace rankwise::transports::tcp {

/// Queues a connection's frames, and writes them to its streams.
class Sender {
 public:
  /// Queues a message, or with a null `send` a header alone.
  void post(const Header& header, Operation* send);

  /// Queues a header ahead of all the frames that have not begun.
  void post_first(const Header& header);

  /// From now on, long messages are striped.
  void start_striping() { is_striping_ = true; }

  /// Writes one batch to a stream. Returns the send that this has finished, if any.
  Operation* advance(int index, Stream& stream);

  bool has_output(int stream) const { return !pieces_[stream].empty(); }

  /// Forgets the sends that have not finished, and returns them.
  std::vector<Operation*> take_unfinished();

 private:
  /// What one stream carries of a frame.
  struct Piece {
    Operation* send;
    Header header;
    bool needs_header;
    ConstBytes rest;
  };

  void cut_into_stripes(Piece& piece);

  std::array<std::deque<Piece>, kStreams> pieces_;
  bool is_striping_ = false;
};

}  // namespace rankwise::transports::tcp
