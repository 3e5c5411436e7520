#include "transports/tcp/sender.h"

namespace rankwise::transports::tcp {

void Sender::post(const Header& header, Operation* send) {
  pieces_[0].push_back({send, header, true, send != nullptr ? send->bytes : Bytes{}});
}

void Sender::post_first(const Header& header) {
  pieces_[0].insert(std::ranges::find_if(pieces_[0], &Piece::needs_header),
                    {nullptr, header, true, {}});
}

void Sender::cut_into_stripes(Piece& piece) {
  piece.header.striped = 1;
  piece.send->parts_left = kStreams;
  for (int stream = 1; stream < kStreams; ++stream)
    pieces_[stream].push_back({piece.send, piece.header, false, stripe(piece.rest, stream)});
  piece.rest = stripe(piece.rest, 0);
}

Operation* Sender::advance(int index, Stream& stream) {
  if (!has_output(index) || !stream.flush()) return nullptr;
  Piece& piece = pieces_[index].front();
  if (piece.needs_header && is_striping_ && piece.rest.size() >= kLongBytes)
    cut_into_stripes(piece);
  if (piece.needs_header || !piece.rest.empty()) {
    const std::size_t headers = std::exchange(piece.needs_header, false) ? 1 : 0;
    const std::size_t taken = stream.write(std::as_bytes(std::span(&piece.header, headers)),
                                           piece.rest, piece.header.encrypted != 0);
    piece.rest = piece.rest.subspan(taken);
    if (piece.send != nullptr) piece.send->add_moved(taken);
    // A send is done only once the kernel has it, since nobody may come back for the rest.
    if (!piece.rest.empty() || !stream.flush()) return nullptr;
  }
  Operation* const send = piece.send;
  pieces_[index].pop_front();
  return send != nullptr && --send->parts_left == 0 ? send : nullptr;
}

std::vector<Operation*> Sender::take_unfinished() {
  std::vector<Operation*> sends;
  for (std::deque<Piece>& pieces : pieces_) {
    for (const Piece& piece : pieces) {
      if (piece.send != nullptr && std::ranges::count(sends, piece.send) == 0)
        sends.push_back(piece.send);
    }
    pieces.clear();
  }
  return sends;
}

}  // namespace rankwise::transports::tcp
