// A libFuzzer target for all that reads bytes from the network. An input's first byte picks
// the part. Errors of ours are the right answer to bad bytes, and anything else is a finding.

#include <array>
#include <cstdlib>
#include <deque>
#include <memory>
#include <stdexcept>

#include "coordinator/beacon.h"
#include "diagnostics/status_codec.h"
#include "net/frame.h"
#include "net/hello.h"
#include "net/tls.h"
#include "store/server.h"
#include "transports/tcp/receiver.h"

namespace rankwise {
namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

/// Whether `action` accepted its bytes.
template <class Action>
bool accepts(Action action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

/// How a stream is cut into reads must not change its frames.
void frames(std::string_view stream) {
  constexpr std::size_t kLimit = 200;
  const auto transcript = [&](std::size_t read_size) {
    net::FrameDecoder decoder(kLimit);
    Writer seen;
    const bool whole = accepts([&] {
      for (std::size_t at = 0; at < stream.size(); at += read_size) {
        for (std::string_view bytes = stream.substr(at, read_size); !bytes.empty();) {
          const auto frame = decoder.feed(bytes);
          if (!frame) continue;
          require(frame->payload.size() <= kLimit);
          seen.put(frame->kind, frame->id, frame->payload, frame->block.view());
        }
      }
    });
    return seen.put(whole).take();
  };
  const std::string expected = transcript(stream.size());
  require(transcript(1) == expected && transcript(7) == expected);
}

/// The key is fresh, so no input passes the handshake. What follows one is reached with a real one.
void handshake(std::string_view bytes) {
  using net::TlsSession;
  static const net::Key key{net::make_secret()};
  std::string output;
  for (const auto role : {TlsSession::Client, TlsSession::Server}) {
    TlsSession session(role, key);
    std::string_view input = bytes;
    accepts([&] { session.handshake(input, output); });
    require(!session.is_established());
  }
  accepts([&] { require(net::ClientInfo::from_hello(bytes).heartbeat_timeout.count() > 0); });
}

/// What was decoded must survive another trip.
template <class Message>
void message(std::string_view bytes) {
  std::string again;
  if (!accepts([&] { again = encode(decode<Message>(bytes)); })) return;
  require(encode(decode<Message>(again)) == again);
}

void status(std::string_view bytes) {
  accepts([&] { coordinator::decode_payloads(bytes); });
  accepts([&] { diagnostics::combine({1, {{}}}, {{0, std::string(bytes)}}); });
}

/// A connection that must get at most one answer to each request.
class Client final : public net::Peer {
 public:
  explicit Client(int pid) : Peer(Process{.host = "host", .pid = pid}) {}

  std::string reached_address() const override { return "127.0.0.1"; }

  void request(net::Service& service, std::string_view payload) {
    const auto id = static_cast<std::uint32_t>(answered_.size());
    answered_.push_back(false);
    try {
      service.request(*this, id, payload);
    } catch (const std::exception&) {
      reject(id, Failure::current());
    }
  }

 private:
  void send(net::FrameKind kind, std::uint32_t id, net::Connection::Payload) override {
    if (kind == net::FrameKind::Notification) return;
    require(id < answered_.size() && !answered_[id]);
    answered_[id] = true;
  }

  std::vector<bool> answered_;
};

/// Bytes become well-formed messages with small values, which reach deeper than raw ones.
class Script {
 public:
  explicit Script(std::string_view bytes) : rest_(bytes) {}

  bool over() const { return rest_.empty(); }
  int below(int limit) { return over() ? 0 : static_cast<unsigned char>(take(1)[0]) % limit; }
  std::string_view raw() { return take(below(256)); }

  std::string request() {
    using coordinator::Topic;
    const auto topic = static_cast<Topic>(below(15));
    Writer out;
    out.put(topic);
    if (topic == Topic::Keys || topic == Topic::Post || topic == Topic::PostOnDisconnect) {
      out.put(store::KeyRequest{static_cast<store::KeyRequest::Verb>(below(8)),
                                std::vector(below(3), name()),
                                std::vector(below(3), take(below(3)))});
    } else if (topic == Topic::Join || topic == Topic::JoinRunning) {
      out.put(coordinator::JoinRequest{"1",
                                       number(),
                                       number(),
                                       "auto",
                                       name(),
                                       name(),
                                       name(),
                                       true,
                                       {below(2) == 0 ? std::vector<int>{} : ranks()},
                                       {"::1", below(2)}});
    } else if (topic == Topic::ReportExit) {
      out.put(coordinator::ExitReport{number(), ranks(), name()});
    } else if (topic == Topic::Barrier) {
      out.put(coordinator::BarrierRequest{name(), number(), number(), name()});
    } else if (topic == Topic::Membership) {
      out.put(coordinator::MembershipRequest{
          name(),
          static_cast<std::uint32_t>(number()),
          {ranks()},
          Seconds{9},
          std::nullopt,
          static_cast<coordinator::MembershipRequest::Newcomers>(below(4))});
    } else if (topic == Topic::Query) {
      out.put(static_cast<coordinator::Query>(below(5)), name());
    } else if (topic == Topic::QueryJob) {
      out.put(std::uint64_t{1}, static_cast<coordinator::Query>(below(5)));
    } else {
      out.put(ranks());
    }
    return out.take();
  }

  std::string notification() {
    using coordinator::Topic;
    const auto topic = static_cast<Topic>(static_cast<int>(Topic::Publish) + below(6));
    if (topic == Topic::PeerMessage) return encode(topic, number(), name(), name());
    if (topic == Topic::Answer) return encode(topic, number(), name());
    if (topic == Topic::OptOut) return encode(topic, name(), ranks());
    if (topic == Topic::Acknowledge) return encode(topic, number());
    return encode(
        topic, coordinator::Event{static_cast<coordinator::Event::Kind>(below(12)), name(), ranks(),
                                  below(2) == 0 ? std::nullopt : std::optional(Failure{}), name()});
  }

 private:
  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  int number() { return below(6) - 1; }
  std::string name() { return std::string(below(2), 'a'); }
  std::vector<int> ranks() {
    std::vector<int> ranks(below(5));
    for (int& rank : ranks) rank = number();
    return ranks;
  }

  std::string_view rest_;
};

/// Clients come, talk and go. A client that has gone is freed, so any later use of it is seen.
void converse(net::Loop& loop, Script script) {
  const bool rank_0_hosts = script.below(2) == 1;
  store::Router service(loop, rank_0_hosts);
  std::array<std::unique_ptr<Client>, 5> clients;
  const auto reach = [&](int index) -> Client& {
    auto& client = clients.at(index);
    if (!client) service.arrived(*(client = std::make_unique<Client>(index)));
    return *client;
  };
  const auto drop = [&](int index, int how) {
    service.gone(reach(index), {.goodbye = how == 0, .reason = "", .evicted = how == 1});
    clients.at(index).reset();
  };

  const int size = script.below(4);
  const net::Endpoint standby{"::1", script.below(2)};
  for (int rank = 0; rank < size; ++rank) {
    reach(rank).request(
        service,
        encode(coordinator::Topic::Join,
               coordinator::JoinRequest{"1", rank, size, "auto", "", "", "", true, {}, standby}));
  }
  while (!script.over()) {
    const int index = script.below(clients.size());
    Client& client = reach(index);
    const int action = script.below(8);
    if (action < 4) {
      client.request(service, action == 0 ? std::string(script.raw()) : script.request());
    } else if (action < 6) {
      const std::string notification =
          action == 4 ? std::string(script.raw()) : script.notification();
      if (!accepts([&] { service.notification(client, notification); })) drop(index, 2);
    } else if (action == 6) {
      service.cancel(client, script.below(4));
    } else {
      drop(index, script.below(3));
    }
  }
  for (int index = 0; index < std::ssize(clients); ++index) drop(index, 0);
}

void server(std::string_view bytes) {
  static net::Loop loop;
  loop.call([&] { converse(loop, Script(bytes)); });
}

/// The streams of a TCP connection, with the bytes that have arrived.
class Streams final : public transports::tcp::Receiver::Owner {
 public:
  std::size_t read(int stream, std::span<std::byte> room, bool /*encrypted*/) override {
    std::string& bytes = unread.at(stream);
    const std::size_t size = bytes.copy(reinterpret_cast<char*>(room.data()), room.size());
    bytes.erase(0, size);
    return size;
  }
  void on_header(const transports::tcp::Header& /*header*/) override {}
  void on_done(transports::tcp::Operation& receive) override {
    require(receive.state.exchange(transports::Request::Done) == transports::Request::Pending);
    require(receive.moved > 0 && receive.moved <= receive.bytes.size());
  }

  std::array<std::string, transports::tcp::kStreams> unread;
};

/// Headers, bytes and receives come in any order. Each receive must end exactly once, and nothing
/// may be written outside it.
void tcp_framing(std::string_view bytes) {
  namespace tcp = transports::tcp;
  Script script(bytes);
  const auto size = [&] { return (script.below(4) == 0 ? tcp::kLongBytes : 0) + script.below(9); };
  const auto small = [&](int limit) { return static_cast<std::uint8_t>(script.below(limit)); };
  Streams streams;
  tcp::Receiver receiver(streams, script.below(2) == 0);
  std::deque<std::vector<std::byte>> rooms;
  std::deque<tcp::Operation> receives;
  accepts([&] {
    while (!script.over()) {
      const int action = script.below(6);
      std::string& unread = streams.unread.at(action < 2 ? 0 : script.below(tcp::kStreams));
      if (action == 0) {
        const tcp::Header header{size(), static_cast<tcp::Header::Kind>(small(8) % 5 * small(2)),
                                 small(4), static_cast<std::uint8_t>(small(3) / 2), small(8)};
        unread.append(reinterpret_cast<const char*>(&header), sizeof header);
      } else if (action == 1) {
        unread += script.raw();
      } else if (action == 2) {
        unread.append(size() / (1 + 3 * script.below(2)), 'x');
      } else if (action == 3) {
        tcp::Operation& receive = receives.emplace_back();
        receive.bytes = rooms.emplace_back(size());
        receive.channel = script.below(transports::kChannels);
        receiver.post(receive);
      } else {
        receiver.advance(script.below(tcp::kStreams));
      }
    }
  });
  for (tcp::Operation* receive : receiver.take_unfinished())
    require(receive->state.exchange(transports::Request::Broken) == transports::Request::Pending);
  for (const tcp::Operation& receive : receives)
    require(receive.state != transports::Request::Pending);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  constexpr std::array kParts = {frames,
                                 handshake,
                                 server,
                                 tcp_framing,
                                 status,
                                 message<store::KeyRequest>,
                                 message<coordinator::JoinRequest>,
                                 message<coordinator::JobInfo>,
                                 message<coordinator::BarrierRequest>,
                                 message<coordinator::Event>,
                                 message<coordinator::MembershipRequest>,
                                 message<coordinator::MembershipResult>,
                                 message<coordinator::Admittance>,
                                 message<coordinator::RosterUpdate>,
                                 message<coordinator::Rejoin>,
                                 message<coordinator::Location>,
                                 message<coordinator::JobSnapshot>};
  if (size > 0)
    kParts.at(static_cast<unsigned char>(data[0]) % kParts.size())({data + 1, size - 1});
  return 0;
}

}  // namespace rankwise
