#include "net/tls.h"

#include <array>

#include "support.h"

namespace rankwise::test {
namespace {

using net::TlsSession;

/// Two ends, and the bytes on their way to each.
struct Wire {
  Wire(const net::Key& client_key, const net::Key& server_key,
       std::uint64_t records_per_key = TlsSession::kRecordsPerKey)
      : client(TlsSession::Client, client_key, records_per_key),
        server(TlsSession::Server, server_key) {}

  /// The server's errors reach the client, whose errors are thrown.
  void shake_hands() {
    while (!client.is_established() || !server.is_established()) {
      deliver(to_client, [&](auto& input) { client.handshake(input, to_server); });
      try {
        deliver(to_server, [&](auto& input) { server.handshake(input, to_client); });
      } catch (const Error&) {
        ASSERT_FALSE(to_client.empty());
      }
    }
  }

  template <class Use>
  void deliver(std::string& bytes, Use use) {
    seen += bytes;
    const std::string taken = std::exchange(bytes, {});
    std::string_view input = taken;
    use(input);
  }

  void send(std::string_view text) { client.encrypt({&text, 1}, to_server); }

  std::string receive() {
    std::string text(to_server.size(), '\0');
    deliver(to_server, [&](auto& input) { text.resize(server.decrypt(input, text)); });
    return text;
  }

  TlsSession client;
  TlsSession server;
  std::string to_client;
  std::string to_server;
  std::string seen;
};

TEST(Secrets, AreSignedWithHmacSha256) {
  // RFC 4231, test case 2.
  EXPECT_EQ(net::sign("Jefe", "what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

TEST(Secrets, APastedKeyIsTheSameKey) {
  const std::string key = std::string(32, 'a') + std::string(32, '7');
  EXPECT_EQ(net::stretch(key), key);
  EXPECT_EQ(net::stretch(" " + std::string(32, 'A') + "\r\n" + std::string(32, '7') + "\n"), key);
  EXPECT_EQ(net::stretch("\tOpen sesame\r\n"), net::stretch("Open sesame"));
  EXPECT_NE(net::stretch("Open sesame"), net::stretch("open sesame"));
}

TEST(Tls, HidesTheDataAndTheSecret) {
  const net::Key key{net::make_secret()};
  Wire wire(key, key);
  wire.shake_hands();
  wire.send("the weights");
  EXPECT_EQ(wire.receive(), "the weights");
  EXPECT_EQ(wire.seen.find("the weights"), std::string::npos);
  EXPECT_EQ(wire.seen.find(key.secret), std::string::npos);
  // The server's key share, of the group X25519, shows an ephemeral exchange.
  const std::size_t server_hello = wire.seen.find(std::string("\x16\x03\x03", 3), 5);
  EXPECT_NE(wire.seen.find(std::string("\x00\x33\x00\x24\x00\x1d", 6), server_hello),
            std::string::npos);
}

TEST(Tls, TellsAWrongSecretFromAnotherJob) {
  const std::string mine = net::make_secret();
  const auto job = net::Key::derive(mine, "job");
  EXPECT_THROW(Wire(net::Key::derive(net::make_secret(), "job"), job).shake_hands(),
               net::WrongSecret);
  EXPECT_TRUE(fails<Error>([&] { Wire(net::Key::derive(mine, "other"), job).shake_hands(); },
                           {"another job"}));
  EXPECT_NO_THROW(Wire({job.secret}, job).shake_hands());
}

TEST(Tls, ARecordingCannotBeReplayed) {
  const net::Key key{net::make_secret()};
  std::string recording;
  Wire wire(key, key);
  wire.deliver(wire.to_client, [&](auto& input) { wire.client.handshake(input, wire.to_server); });
  recording = wire.to_server;
  wire.deliver(wire.to_server, [&](auto& input) { wire.server.handshake(input, wire.to_client); });
  wire.deliver(wire.to_client, [&](auto& input) { wire.client.handshake(input, recording); });

  TlsSession server(TlsSession::Server, key);
  std::string_view input = recording;
  EXPECT_THROW(server.handshake(input, wire.to_client), Error);
}

TEST(Tls, NoticesAnyChangedByte) {
  const net::Key key{net::make_secret()};
  for (std::size_t at = 5; at < 25; ++at) {
    Wire wire(key, key);
    wire.shake_hands();
    wire.send("sum");
    wire.to_server.at(at) ^= 1;
    EXPECT_TRUE(fails<Error>([&] { wire.receive(); }, {"changed on the way"}));
  }
}

TEST(Tls, RenewsItsKeyAndKeepsTheBytes) {
  const net::Key key{net::make_secret()};
  Wire renewing(key, key, 2);
  Wire steady(key, key);
  for (Wire* wire : {&renewing, &steady}) {
    wire->shake_hands();
    wire->seen.clear();
    for (const std::size_t size : {1, 16383, 16384, 16385, 100'000, 1}) {
      const std::string body(size, 'b');
      wire->client.encrypt(std::array<std::string_view, 3>{"head", body, "tail"}, wire->to_server);
      EXPECT_EQ(wire->receive(), "head" + body + "tail");
    }
  }
  EXPECT_GT(renewing.seen.size(), steady.seen.size());
}

}  // namespace
}  // namespace rankwise::test
