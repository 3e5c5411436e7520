// What is particular to rankwise's own transport.

#include "transports/tcp/tcp.h"

#include <filesystem>
#include <random>

#include "net/clients.h"
#include "transports/connections.h"
#include "transports/tcp/framing.h"

namespace rankwise::test {
namespace {

namespace tcp = transports::tcp;

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

std::vector<std::byte> noise(std::size_t size, std::mt19937& random) {
  std::vector<std::byte> bytes(size);
  const std::size_t start = random();
  for (std::size_t i = 0; i < size; i += 61) bytes[i] = static_cast<std::byte>(start + i / 7);
  return bytes;
}

class Tcp : public testing::TestWithParam<bool> {
 protected:
  static std::unique_ptr<Connection> open(const std::string& secret = "secret",
                                          const std::string& address = "127.0.0.1") {
    return tcp::make_transport({address, secret, GetParam(), kPatience})->open();
  }

  void expect_to_carry(std::size_t size, int from = 0) {
    const auto sent = noise(size, random);
    std::vector<std::byte> got(size);
    const auto send = ends[from]->send(0, sent, Content::Array);
    EXPECT_EQ(outcome(*ends[1 - from]->receive(0, got)), Request::Done);
    EXPECT_EQ(outcome(*send), Request::Done);
    EXPECT_TRUE(got == sent);
  }

  Ends ends = {open(), open()};
  std::mt19937 random{1};
};

INSTANTIATE_TEST_SUITE_P(Encrypted, Tcp, testing::Bool());

TEST_P(Tcp, MessagesOfAnySizeMeetTheirReceivesInOrder) {
  connect(ends);
  constexpr std::array<std::size_t, 9> kSizes = {
      1, 1024, 1025, 16368, 16369, 131'073, tcp::kLongBytes - 1, tcp::kLongBytes, 3'000'001};
  for (int round = 0; round < 12; ++round) {
    struct Message {
      int from;
      int channel;
      std::vector<std::byte> sent;
      std::vector<std::byte> got;
    };
    std::vector<Message> messages;
    for (int i = 0; i < 12; ++i) {
      const std::size_t size = kSizes[random() % kSizes.size()];
      messages.push_back({static_cast<int>(random() % 2),
                          static_cast<int>(random() % transports::kChannels), noise(size, random),
                          std::vector<std::byte>(size)});
    }
    // A receive comes before its message, while that arrives, or after it.
    std::vector<std::unique_ptr<Request>> requests;
    for (std::size_t sends = 0, receives = 0; sends + receives < 2 * messages.size();) {
      if (receives == messages.size() || (sends < messages.size() && random() % 3 > 0)) {
        const Message& next = messages[sends++];
        requests.push_back(ends[next.from]->send(
            next.channel, next.sent, random() % 4 > 0 ? Content::Array : Content::Other));
      } else {
        Message& next = messages[receives++];
        requests.push_back(ends[1 - next.from]->receive(next.channel, next.got));
      }
      requests[random() % requests.size()]->poll();
    }
    for (const auto& request : requests) ASSERT_EQ(outcome(*request), Request::Done);
    for (const Message& message : messages) ASSERT_TRUE(message.got == message.sent);
  }
}

TEST_P(Tcp, OnlyLongMessagesGetMoreStreams) {
  const auto before = open_descriptors();
  connect(ends);
  expect_to_carry(tcp::kLongBytes - 1);
  EXPECT_EQ(open_descriptors(), before + 2);
  EXPECT_TRUE(poll_until(Deadline(kPatience), [&] {
    expect_to_carry(tcp::kLongBytes);
    return open_descriptors() == before + std::ptrdiff_t{2} * tcp::kStreams;
  }));
  for (const int from : {0, 1, 0, 1}) expect_to_carry(5'000'003, from);
}

TEST_P(Tcp, AFlushCoversEveryStream) {
  connect(ends);
  for (int i = 0; i < 5; ++i) expect_to_carry(tcp::kLongBytes);
  const auto sent = noise(8 << 20, random);
  std::vector<std::byte> got(sent.size());
  const auto receive = ends[1]->receive(0, got);
  const auto send = ends[0]->send(0, sent, Content::Array);
  EXPECT_EQ(outcome(*ends[0]->flush()), Request::Done);
  EXPECT_EQ(receive->moved(), sent.size());
}

TEST_P(Tcp, WorksOverIpv6) {
  ends = {open("secret", "::1"), open("secret", "::1")};
  connect(ends);
  expect_to_carry(100);
}

TEST_P(Tcp, StrangersAtAnyMomentDoNoHarm) {
  const auto before = open_descriptors();
  std::vector<RawSocket> strangers;
  const auto call = [&] {
    for (const auto& end : ends) {
      for (const char* bytes : {"GET / HTTP/1.1\r\n\r\n", "", "\x16\x03\x01\x3f\xff\x01"}) {
        strangers.push_back(RawSocket::to(port_of(*end)));
        strangers.back().send(bytes);
      }
      EXPECT_THROW(RawSocket::to(port_of(*end)).start_tls({"a guess"}), net::WrongSecret);
    }
  };
  for (int i = 0; i < 80; ++i) call();
  // Each end has had 160 that wait.
  EXPECT_LT(open_descriptors() - before - std::ssize(strangers), 2 * 100);
  connect(ends);
  call();
  for (int i = 0; i < 5; ++i) expect_to_carry(1 << 20);
}

TEST_P(Tcp, AnEndWithAnotherSecretDoesNotConnect) {
  ends[1] = open("another");
  const std::array requests = {ends[0]->connect(ends[1]->address()),
                               ends[1]->connect(ends[0]->address())};
  EXPECT_TRUE(poll_until(Deadline(kPatience), [&] {
    return requests[0]->poll() == Request::Broken || requests[1]->poll() == Request::Broken;
  }));
  EXPECT_NE(requests[0]->poll(), Request::Done);
  EXPECT_NE(requests[1]->poll(), Request::Done);
  EXPECT_TRUE(says(ends[0]->error_text() + ends[1]->error_text(), {"different token"}));
}

}  // namespace
}  // namespace rankwise::test
