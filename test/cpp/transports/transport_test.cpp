// What a transport promises, where its library by itself would not keep the promise.

#include <cstring>

#include "base/serialize.h"
#include "init/modules.h"
#include "net/socket.h"
#include "transports/connections.h"
#include "transports/tcp/tcp.h"

namespace rankwise::test {
namespace {

class Connections : public testing::TestWithParam<std::string> {
 protected:
  static std::unique_ptr<Connection> open() {
    if (!GetParam().starts_with("tcp"))
      return init::start_transport(GetParam(), "127.0.0.1")->open();
    return transports::tcp::make_transport({"127.0.0.1", "secret", GetParam() == "tcp", kPatience})
        ->open();
  }

  void connect() { test::connect(ends); }

  Ends ends = {open(), open()};
  std::vector<std::byte> data = std::vector(100, std::byte{7});
  std::vector<std::byte> room = std::vector(100, std::byte{0});
};

using CheckedConnections = Connections;
INSTANTIATE_TEST_SUITE_P(, Connections, testing::Values("tcp", "tcp_clear", "gloo", "ucx"));
// Gloo would end the process. The algorithms never send more than the receive takes.
INSTANTIATE_TEST_SUITE_P(, CheckedConnections, testing::Values("tcp", "tcp_clear", "ucx"));

TEST_P(Connections, AWaitEndsWithoutHarmingTheRequest) {
  connect();
  const auto receive = ends[1]->receive(0, room);
  EXPECT_EQ(receive->wait(), Request::Pending);
  EXPECT_EQ(outcome(*ends[0]->send(0, data, Content::Array)), Request::Done);
  EXPECT_EQ(outcome(*ends[0]->flush()), Request::Done);
  ends[0]->abort();
  EXPECT_TRUE(receive->settle());
  EXPECT_EQ(room, data);
}

TEST_P(CheckedConnections, AMessageLongerThanItsReceiveOnlyBreaksTheWire) {
  connect();
  const auto receive = ends[1]->receive(0, std::span(room).first(10));
  const auto send = ends[0]->send(0, data, Content::Array);
  EXPECT_EQ(outcome(*receive), Request::Broken);
  EXPECT_EQ(room[10], std::byte{0});
  EXPECT_FALSE(ends[1]->error_text().empty());
}

TEST_P(Connections, ACutInMidTransferLetsGoOfTheBuffer) {
  for (int trial = 0; trial < 4; ++trial) {
    ends = {open(), open()};
    connect();
    std::array buffers = {std::string(16 << 20, 's'), std::string(16 << 20, 'r')};
    std::array requests = {ends[0]->send(0, std::as_bytes(std::span(buffers[0])), Content::Array),
                           ends[1]->receive(0, std::as_writable_bytes(std::span(buffers[1])))};
    std::this_thread::sleep_for(std::chrono::milliseconds(1 + trial));
    const int end = trial % 2;
    ends[end]->abort();
    requests[end].reset();
    std::memset(buffers[end].data(), 'x', buffers[end].size());
    requests[1 - end]->settle();
    EXPECT_EQ(buffers[1].find(end == 0 ? 'x' : 's'), std::string::npos);
  }
}

/// Gloo's lower port waits to be called, and of the others' ids the higher.
int waiting_end(const Ends& ends, bool is_gloo) {
  const auto order = [&](int end) {
    const std::string address = ends[end]->address();
    return is_gloo ? decode<std::uint16_t>(address.substr(2, 2))
                   : ~decode<std::uint64_t>(address.substr(0, 8));
  };
  return order(0) <= order(1) ? 0 : 1;
}

TEST_P(Connections, CuttingEndsAConnectThatWouldWaitForEver) {
  const int waiter = waiting_end(ends, GetParam() == "gloo");
  const auto connecting = ends[waiter]->connect(ends[1 - waiter]->address());
  EXPECT_EQ(connecting->wait(), Request::Pending);
  ends[waiter]->abort();
  EXPECT_EQ(outcome(*connecting), Request::Broken);
}

TEST(Gloo, AConnectThatIsGivenUpClosesItsOwnPort) {
  const auto transport = init::start_transport("gloo", "127.0.0.1");
  Ends ends = {transport->open(), transport->open()};
  const int waiter = waiting_end(ends, true);
  const int port = port_of(*ends[waiter]);
  const bool is_shared = port == port_of(*ends[1 - waiter]);  // Newer versions have one port.
  EXPECT_EQ(ends[waiter]->connect(ends[1 - waiter]->address())->wait(), Request::Pending);
  ends = {};
  std::string why;
  EXPECT_TRUE(is_shared || !net::connect_to({"127.0.0.1", port}, Deadline(kPatience), why));
}

}  // namespace
}  // namespace rankwise::test
