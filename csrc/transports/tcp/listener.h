#pragma once

#include <functional>
#include <list>
#include <memory>

#include "net/socket.h"
#include "transports/tcp/framing.h"
#include "transports/tcp/stream.h"

namespace rankwise::transports::tcp {

/// The transport's port. It keeps each caller until that has proved the secret and said which
/// connection it is for, and drops the rest in bounded time and memory.
class Listener {
 public:
  /// `adopt` gets each stream that has sent its Hello.
  Listener(StreamContext& context, const std::string& address,
           std::function<void(const Hello&, std::unique_ptr<Stream>)> adopt);

  const net::Endpoint& endpoint() const { return endpoint_; }

  /// Takes the callers that wait, and returns 0 or the errno that has stopped it. At most
  /// `expected` streams can be on their way from the job's ranks.
  int accept_all(std::size_t expected);

  /// Advances the handshakes as far as they can go.
  void advance();

  void drop_overdue();

 private:
  struct Caller {
    std::unique_ptr<Stream> stream;
    Deadline deadline{net::kHandshakeTimeout};
    Hello hello{};
    std::size_t hello_bytes = 0;
  };

  bool greet(Caller& caller);
  void drop_one();

  StreamContext& context_;
  std::function<void(const Hello&, std::unique_ptr<Stream>)> adopt_;
  Fd socket_;
  net::Endpoint endpoint_;
  std::list<Caller> callers_;
};

}  // namespace rankwise::transports::tcp
