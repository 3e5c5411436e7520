// The messaging layer, under a service that only echoes.

#include <poll.h>
#include <sys/resource.h>

#include <atomic>
#include <future>
#include <random>
#include <set>

#include "net/clients.h"
#include "net/server.h"
#include "rankwise/world.h"

namespace rankwise::test {
namespace {

using net::FrameKind;

constexpr std::size_t kMaxFrame = 1 << 20;
constexpr std::size_t kBigReply = std::size_t{32} << 20;

TEST(Frames, AreTheSameHoweverTheStreamIsCut) {
  const std::string stream = framed(FrameKind::Request, "hello", 7) + framed(FrameKind::Ping, "");
  for (std::size_t piece = 1; piece <= stream.size(); ++piece) {
    net::FrameDecoder decoder(5);
    std::string again;
    for (std::size_t at = 0; at < stream.size(); at += piece) {
      for (auto bytes = std::string_view(stream).substr(at, piece); !bytes.empty();) {
        if (auto frame = decoder.feed(bytes))
          again += framed(frame->kind, frame->payload, frame->id);
      }
    }
    EXPECT_EQ(again, stream) << piece;
  }
}

TEST(Endpoint, AcceptsHostsAndRefusesTheRest) {
  EXPECT_EQ(net::Endpoint::checked(" [::1] ", 80).describe(), "[::1]:80");
  EXPECT_EQ(net::Endpoint::checked("node", 65535).describe(), "node:65535");
  for (const char* host : {"", " ", "[]", "node:80", "tcp://node", "a b", "[::1]:80"}) {
    EXPECT_THROW(net::Endpoint::checked(host, 80), std::invalid_argument) << host;
  }
  EXPECT_THROW(net::Endpoint::checked("node", -1), std::invalid_argument);
  EXPECT_THROW(net::Endpoint::checked("node", 65536), std::invalid_argument);
}

TEST(Listener, OnALoopbackHostBindsNothingElse) {
  EXPECT_EQ(net::local_endpoint(net::listen_on({"127.0.0.1", 0})).host, "127.0.0.1");
  EXPECT_EQ(net::local_endpoint(net::listen_on({"LocalHost", 0})).host, "127.0.0.1");
  EXPECT_EQ(net::local_endpoint(net::listen_on({"::1", 0})).host, "::1");
}

TEST(Listener, FreePortsDiffer) {
  const std::vector<int> ports = get_free_ports(100);
  const std::set<int> distinct(ports.begin(), ports.end());
  ASSERT_EQ(distinct.size(), 100);
  EXPECT_GT(*distinct.begin(), 0);
  EXPECT_THROW(get_free_ports(-1), std::invalid_argument);
}

/// Answers a request with itself, except "big", "throw", and "hold", which waits to be cancelled.
class Messaging : public testing::Test, public net::Service {
 protected:
  void SetUp() override {
    Fd listener = net::listen_on(loopback());
    port = net::local_endpoint(listener).port;
    loop.call([&] { server.emplace(loop, std::move(listener), usual_key(), kMaxFrame, *this); });
  }

  void TearDown() override {
    loop.call([this] { server.reset(); });
  }

  void arrived(net::Peer& /*peer*/) override {}
  void request(net::Peer& peer, std::uint32_t id, std::string_view payload) override {
    ++requests;
    if (payload == "throw") throw MismatchError("as asked", {4});
    if (payload == "big") return peer.reply(id, std::string(kBigReply, 'x'));
    if (payload != "hold") peer.reply(id, std::string(payload));
  }
  void cancel(net::Peer& peer, std::uint32_t id) override {
    peer.reject(id, {Failure::Timeout, "cancelled"});
  }
  void notification(net::Peer& /*peer*/, std::string_view /*payload*/) override { ++notifications; }
  void gone(net::Peer& /*peer*/, const net::CloseInfo& close_info) override {
    endings.push_back(close_info);
  }

  net::CloseInfo first_ending() {
    const auto any = [this] { return loop.call([this] { return !endings.empty(); }); };
    EXPECT_TRUE(poll_until(Deadline(kPatience), any));
    return loop.call([this] { return endings.at(0); });
  }

  void expect_to_serve() const {
    EXPECT_EQ(connect_as(other_process(9), port)->call("echo", Deadline(kPatience)), "echo");
  }

  net::Loop loop;
  std::optional<net::Server> server;
  int port = 0;
  std::atomic<int> requests = 0;
  std::atomic<int> notifications = 0;
  std::vector<net::CloseInfo> endings;
};

TEST_F(Messaging, ARequestIsAnsweredRejectedOrCancelled) {
  const auto client = connect_as(other_process(1), port);
  EXPECT_EQ(thrown<MismatchError>([&] { client->call("throw", Deadline(kPatience)); }).ranks(),
            std::vector{4});
  EXPECT_TRUE(fails<TimeoutError>([&] { client->call("hold", Deadline(kMoment)); }, {"cancelled"}));
  EXPECT_THROW(client->call("hold", Deadline(kPatience), [] { throw std::domain_error("stop"); }),
               std::domain_error);
  for (const std::size_t size : {std::size_t{0}, kMaxFrame}) {
    const std::string payload(size, 'x');
    EXPECT_TRUE(client->call(payload, Deadline(kPatience)) == payload);
  }
}

TEST_F(Messaging, ClosingDeliversWhatWasSentAndSaysGoodbye) {
  const auto client = connect_as(other_process(1), port);
  for (int i = 0; i < 100; ++i) client->notify("news");
  client->close();
  EXPECT_TRUE(first_ending().goodbye);
  EXPECT_EQ(notifications, 100);
  EXPECT_THROW(client->call("echo", Deadline(kPatience)), net::Client::Disconnected);
}

TEST_F(Messaging, AnEndWithoutGoodbyeIsADeath) {
  RawSocket::to(port).shake_hands(other_process(1));
  EXPECT_FALSE(first_ending().goodbye);
}

TEST_F(Messaging, StrangersAreDroppedBeforeTheyReachTheService) {
  std::mt19937 random(1);
  std::string noise(4096, '\0');
  for (char& byte : noise) byte = static_cast<char>(random());
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), noise,
                                   encode(~std::uint64_t{0}, FrameKind::Hello, 0),
                                   encode(net::kMaxHandshakeBytes + 1, FrameKind::Hello, 0),
                                   framed(FrameKind::Request, "echo")}) {
    const auto stranger = RawSocket::to(port);
    stranger.send(bytes);
    stranger.await_end();
  }
  EXPECT_EQ(requests, 0);
  expect_to_serve();
}

TEST_F(Messaging, AWrongSecretIsRefusedAndRemembered) {
  std::string why;
  const auto connect = [&] {
    net::Client::connect(std::make_shared<net::Loop>(), loopback(port),
                         {{net::make_secret()}, {other_process(1), kPatience}, kMaxFrame},
                         Deadline(kPatience), why);
  };
  EXPECT_TRUE(fails<net::WrongSecret>(connect, {"different token", "RANKWISE_TOKEN", "scp -p"}));
  EXPECT_TRUE(says(loop.call([this] { return server->refusals(); }),
                   {"127.0.0.1", Process::self().describe()}));
  expect_to_serve();
}

TEST_F(Messaging, NothingIsServedBeforeAHello) {
  const auto client = RawSocket::to(port);
  client.start_tls();
  client.send(framed(FrameKind::Request, "echo"));
  EXPECT_FALSE(client.receive());
  EXPECT_EQ(requests, 0);
}

TEST_F(Messaging, ASilentStrangerIsDroppedAndHoldsUpNobody) {
  const auto stranger = RawSocket::to(port);
  stranger.send("\x16");
  expect_to_serve();
  EXPECT_FALSE(stranger.receive());
}

TEST_F(Messaging, SilentStrangersGetOnlyAShareOfTheDescriptors) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit lower{512, limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &lower), 0);
  // The test holds the other end of each, so without a limit these would need 600.
  std::vector<RawSocket> strangers;
  strangers.reserve(300);
  for (int i = 0; i < 300; ++i) strangers.push_back(RawSocket::to(port));
  expect_to_serve();
  setrlimit(RLIMIT_NOFILE, &limit);
}

TEST_F(Messaging, AFrameOverTheLimitDropsAClient) {
  const auto client = RawSocket::to(port);
  client.shake_hands(other_process(1));
  client.send(encode(kMaxFrame + 1, FrameKind::Request, 1));
  EXPECT_FALSE(client.receive());
  expect_to_serve();
}

TEST_F(Messaging, HeartbeatsTellAFrozenClientFromAnIdleOne) {
  const auto idle = connect_as(other_process(1), port, Seconds{1});
  const auto frozen = RawSocket::to(port);
  frozen.shake_hands(other_process(2), Seconds{1.5});
  const net::CloseInfo close_info = first_ending();
  EXPECT_FALSE(close_info.goodbye);
  EXPECT_TRUE(says(close_info.reason, {"no heartbeat for 1.5 s"}));
  EXPECT_EQ(idle->call("echo", Deadline(kPatience)), "echo");
}

TEST_F(Messaging, AClientNoticesAFrozenServer) {
  const auto client = connect_as(other_process(1), port, Seconds{1});
  std::promise<void> thaw;
  const auto frozen = std::make_shared<std::promise<void>>();
  loop.post([frozen, thawed = thaw.get_future().share()] {
    frozen->set_value();
    thawed.wait();
  });
  frozen->get_future().wait();
  EXPECT_TRUE(fails<net::Client::Disconnected>([&] { client->call("echo", Deadline(kPatience)); },
                                               {"no heartbeat"}));
  thaw.set_value();
}

TEST_F(Messaging, AClientThatDoesNotListenIsServedOnlyAsItReads) {
  const auto client = RawSocket::to(port);
  client.shake_hands(other_process(1));
  const std::string request = framed(FrameKind::Request, "big");
  client.send(request + request + request);
  ASSERT_TRUE(poll_until(Deadline(kPatience), [&] { return requests > 0; }));
  expect_to_serve();
  EXPECT_EQ(requests, 2);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(client.expect(FrameKind::Reply).size(), kBigReply);
}

TEST_F(Messaging, ADownloadMayOutlastTheHeartbeatTimeout) {
  const auto client = RawSocket::to(port);
  client.shake_hands(other_process(1), Seconds{1});
  client.send(framed(FrameKind::Request, "big"));
  constexpr int kPieces = 32;
  for (int piece = 0; piece < kPieces; ++piece) {
    client.send(framed(FrameKind::Ping, ""));
    ASSERT_TRUE(client.read(kBigReply / kPieces)) << piece;
    std::this_thread::sleep_for(Seconds{0.07});
  }
}

TEST_F(Messaging, AClientThatFreezesDuringADownloadIsDropped) {
  const auto client = RawSocket::to(port);
  client.shake_hands(other_process(1), Seconds{1});
  client.send(framed(FrameKind::Request, "big") + framed(FrameKind::Ping, ""));
  EXPECT_TRUE(says(first_ending().reason, {"no heartbeat"}));
}

TEST(Connection, CrossingGoodbyesNeedNoTimer) {
  std::array<int, 2> pair{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), 0);
  net::Loop loop;
  std::vector<std::shared_ptr<net::Connection>> ends;
  int goodbyes = 0;
  int frames = 0;
  const net::Connection::Events events{
      [&](net::Frame&&) { ++frames; },
      [&](const net::CloseInfo& close_info) { goodbyes += close_info.goodbye ? 1 : 0; }};
  loop.call([&] {
    for (const auto role : {net::TlsSession::Client, net::TlsSession::Server}) {
      ends.push_back(
          std::make_shared<net::Connection>(loop, Fd(pair[role]), role, usual_key(), events));
      ends.back()->send(FrameKind::Hello);
    }
  });
  while (loop.call([&] { return frames; }) < 2) {
  }
  loop.call([&] {
    for (const auto& end : ends) end->leave();
  });
  // Turns of the loop, not seconds: a socket pair delivers at once, and each turn reads.
  for (int turn = 0; turn < 10; ++turn) loop.call([] {});
  loop.call([&] { ends.clear(); });
  EXPECT_EQ(goodbyes, 2);
}

TEST(Client, NamesAServerThatIsSomethingElse) {
  const Fd listener = net::listen_on(loopback());
  auto other = std::async(std::launch::async, [&] {
    pollfd watched{listener.get(), POLLIN, 0};
    EXPECT_EQ(poll(&watched, 1, static_cast<int>(kPatience.count() * 1000)), 1);
    RawSocket socket(Fd(accept(listener.get(), nullptr, nullptr)));
    socket.send("HTTP/1.1 400 Bad Request\r\n\r\n");
    return socket;
  });
  EXPECT_TRUE(fails<RendezvousError>(
      [&] { connect_as(other_process(1), net::local_endpoint(listener).port); },
      {"127.0.0.1", "does not speak the rankwise protocol"}));
  other.get();
}

}  // namespace
}  // namespace rankwise::test
