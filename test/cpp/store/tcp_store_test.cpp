// Opening and closing a TCPStore, and what its server takes from whom.

#include <netinet/in.h>

#include <future>

#include "coordinator/protocol.h"
#include "net/clients.h"
#include "rankwise/store.h"
#include "store/key_request.h"

namespace rankwise::test {
namespace {

using coordinator::Topic;
using store::KeyRequest;

constexpr const char* kHost = "127.0.0.1";

TCPStore serve(const std::string& token = "", int port = 0) {
  return {kHost, port, {true, kPatience, token}};
}

TCPStore dial(int port, const std::optional<std::string>& token = "") {
  return {kHost, port, {false, kPatience, token}};
}

/// Holds a loopback port without listening, and lets a server bind it too. No other program can
/// then be given the port, and a client finds nobody there.
Fd hold_port() {
  Fd holder(::socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  const int on = 1;
  if (bind(holder.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 ||
      setsockopt(holder.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0) {
    throw std::runtime_error("cannot hold a port");
  }
  return holder;
}

TEST(TCPStore, PortZeroPicksAPortAndATakenOneIsNamed) {
  const TCPStore first = serve();
  const TCPStore second = serve();
  EXPECT_GT(first.port(), 0);
  EXPECT_NE(first.port(), second.port());
  EXPECT_TRUE(fails<RendezvousError>([&] { serve("", first.port()); },
                                     {std::to_string(first.port()), "in use"}));
  EXPECT_THROW(dial(0), std::invalid_argument);
}

TEST(TCPStore, AClientMayStartFirstAndAPortMayBeReusedAtOnce) {
  const Fd holder = hold_port();
  const int port = net::local_endpoint(holder).port;
  for (const char* value : {"first", "second"}) {
    auto got = std::async(std::launch::async, [&] { return dial(port).get("key"); });
    ASSERT_EQ(got.wait_for(kMoment), std::future_status::timeout);
    TCPStore server = serve("", port);
    server.set("key", value);
    EXPECT_EQ(got.get(), value);
  }
}

TEST(TCPStore, AnAbsentServerIsNamedAtTheTimeout) {
  const Fd holder = hold_port();
  const net::Endpoint absent = net::local_endpoint(holder);
  EXPECT_TRUE(fails<RendezvousError>(
      [&] {
        TCPStore(kHost, absent.port, {false, kMoment});
      },
      {absent.describe(), "0.05 s", "refused"}));
}

TEST(TCPStore, BothEndsNeedTheSameToken) {
  TCPStore guarded = serve("secret");
  const TCPStore open = serve();
  EXPECT_TRUE(fails<RendezvousError>([&] { dial(guarded.port(), "wrong"); }, {"different token"}));
  EXPECT_TRUE(fails<RendezvousError>([&] { dial(guarded.port()); }, {"RANKWISE_TOKEN"}));
  EXPECT_TRUE(fails<RendezvousError>([&] { dial(open.port(), "secret"); }, {"different token"}));
  dial(guarded.port(), "secret").set("key", "value");
  EXPECT_EQ(guarded.get("key"), "value");
}

TEST(TCPStore, TheTokenDefaultsToTheEnvironments) {
  const Variable token("RANKWISE_TOKEN", "secret");
  const TCPStore server = serve("secret");
  EXPECT_EQ(dial(server.port(), std::nullopt).add("n", 1), 1);
}

TEST(TCPStore, ClosingEndsWaitsHereAndElsewhere) {
  TCPStore server = serve();
  TCPStore client = dial(server.port());
  auto here = std::async(std::launch::async, [&] { server.get("never"); });
  auto elsewhere = std::async(std::launch::async, [&] { client.get("never"); });
  ASSERT_EQ(elsewhere.wait_for(kMoment), std::future_status::timeout);
  server.close();
  server.close();
  EXPECT_TRUE(fails<PeerLostError>([&] { here.get(); }, {"closed here"}));
  EXPECT_TRUE(fails<PeerLostError>([&] { elsewhere.get(); }, {kHost, "shut down"}));
  EXPECT_THROW(client.set("key", ""), PeerLostError);
}

Store::Strings ask(net::Client& client, const KeyRequest& request) {
  return decode<Store::Strings>(client.call(encode(Topic::Keys, request), Deadline(kPatience)));
}

TEST(TCPStore, TheServerLingersUntilOtherProcessesHaveLeft) {
  TCPStore server = serve();
  server.set("key", "value");
  auto slow = connect_as(other_process(1), server.port());
  auto closed = std::async(std::launch::async, [&] { server.close(2 * kPatience); });
  ASSERT_EQ(closed.wait_for(4 * kMoment), std::future_status::timeout);
  EXPECT_EQ(ask(*slow, {KeyRequest::Get, {"key"}}), Store::Strings{"value"});
  slow.reset();
  EXPECT_EQ(closed.wait_for(kPatience), std::future_status::ready);
}

TEST(TCPStore, LingeringIsBounded) {
  TCPStore server = serve();
  const auto slow = connect_as(other_process(1), server.port());
  server.close(kMoment);
  EXPECT_TRUE(thrown<net::Client::Disconnected>([&] { ask(*slow, {}); }).close_info.goodbye);
}

TEST(TCPStore, TheServerChecksRequestsItself) {
  TCPStore server = serve();
  const auto client = connect_as(other_process(1), server.port());
  for (const KeyRequest& request :
       {KeyRequest{KeyRequest::Set, {"key"}}, KeyRequest{KeyRequest::Delete},
        KeyRequest{KeyRequest::CompareSet, {"key"}, {"one"}},
        KeyRequest{KeyRequest::Get, {std::string(Store::kMaxKeyBytes + 1, 'k')}},
        KeyRequest{static_cast<KeyRequest::Verb>(99)}}) {
    EXPECT_THROW(ask(*client, request), std::invalid_argument);
  }
  for (const std::string& bytes :
       {std::string(), std::string("\x63"), encode(Topic::Keys, KeyRequest::Get, ~std::uint64_t{0}),
        encode(Topic::Join, "1", 2, 2, "", ""), encode(Topic::Barrier, "m", 0, 2, ""),
        encode(Topic::Identify, std::vector{0})}) {
    EXPECT_THROW(client->call(bytes, Deadline(kPatience)), Error);
  }
  EXPECT_EQ(ask(*client, {KeyRequest::Count}), Store::Strings{"0"});
}

TEST(TCPStore, AClientThatDiesWaitingIsForgotten) {
  TCPStore server = serve();
  const auto doomed = RawSocket::to(server.port());
  doomed.shake_hands(other_process(1));
  doomed.send(
      framed(net::FrameKind::Request, encode(Topic::Keys, KeyRequest{KeyRequest::Get, {"key"}})) +
      framed(net::FrameKind::Notification, "junk"));
  ASSERT_FALSE(doomed.receive());
  server.set("key", "value");
  EXPECT_EQ(server.get("key"), "value");
}

TEST(TCPStore, PostsTakeTurnsAndAWillIsPostedLast) {
  TCPStore server = serve();
  TCPStore client = dial(server.port());
  client.post_on_disconnect("log", "replaced");
  client.post_on_disconnect("log", "gone");
  client.post("log", "first");
  server.post("log", "second");
  EXPECT_EQ(server.get("log"), "2");
  const std::jthread leaver([&] { client.close(); });
  EXPECT_EQ(server.multi_get({"log/1", "log/2", "log/3"}),
            (Store::Strings{"first", "second", "gone"}));

  server.set("text", "no counter");
  EXPECT_TRUE(fails<std::invalid_argument>([&] { server.post("text", ""); }, {"not a 64-bit"}));
  const std::string longest(Store::kMaxKeyBytes, 'k');
  EXPECT_TRUE(fails<std::invalid_argument>([&] { server.post(longest, ""); }, {"limit"}));
}

}  // namespace
}  // namespace rankwise::test
