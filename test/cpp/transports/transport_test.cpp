// What a transport promises, where its library by itself would not keep the promise.

#include <sys/socket.h>

#include <cstring>

#include "init/modules.h"
#include "net/socket.h"
#include "ranks.h"
#include "transports/interface/transport.h"

namespace rankwise::test {
namespace {

using transports::Connection;
using transports::Request;

Request::State outcome(Request& request) {
  Request::State state{};
  for (const Deadline deadline(kPatience); !deadline.passed();) {
    if ((state = request.wait()) != Request::Pending) break;
  }
  return state;
}

class Connections : public testing::TestWithParam<const char*> {
 protected:
  static std::unique_ptr<Connection> open() {
    return init::start_transport(GetParam(), "127.0.0.1")->open();
  }

  void connect() {
    on_threads(2, [&](int end) { EXPECT_TRUE(ends[end]->connect(ends[1 - end]->address())); });
  }

  std::array<std::unique_ptr<Connection>, 2> ends = {open(), open()};
  std::vector<std::byte> data = std::vector(100, std::byte{7});
  std::vector<std::byte> room = std::vector(100, std::byte{0});
};

using GlooConnections = Connections;
INSTANTIATE_TEST_SUITE_P(, Connections, testing::Values("gloo", "ucx"));
INSTANTIATE_TEST_SUITE_P(, GlooConnections, testing::Values("gloo"));

TEST_P(Connections, AWaitEndsWithoutHarmingTheRequest) {
  connect();
  const auto receive = ends[1]->receive(0, room);
  EXPECT_EQ(receive->wait(), Request::Pending);
  EXPECT_EQ(outcome(*ends[0]->send(0, data)), Request::Done);
  EXPECT_EQ(outcome(*ends[0]->flush()), Request::Done);
  ends[0]->abort();
  EXPECT_TRUE(receive->settle());
  EXPECT_EQ(room, data);
}

TEST_P(Connections, AMessageLongerThanItsReceiveOnlyBreaksTheWire) {
  connect();
  const auto receive = ends[1]->receive(0, std::span(room).first(10));
  const auto send = ends[0]->send(0, data);
  EXPECT_EQ(outcome(*receive), Request::Broken);
  EXPECT_EQ(room[10], std::byte{0});
  EXPECT_FALSE(ends[1]->error_text().empty());
}

TEST_P(Connections, ACutInMidTransferLetsGoOfTheBuffer) {
  for (int trial = 0; trial < 4; ++trial) {
    ends = {open(), open()};
    connect();
    std::array buffers = {std::string(16 << 20, 's'), std::string(16 << 20, 'r')};
    std::array requests = {ends[0]->send(0, std::as_bytes(std::span(buffers[0]))),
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

TEST_P(GlooConnections, AStrangerOnlyBreaksTheWire) {
  const std::string address = ends[0]->describe(ends[0]->address());
  const int port = std::stoi(address.substr(address.rfind(' ') + 1));
  std::string why;
  const Fd stranger = net::connect_to({"127.0.0.1", port}, Deadline(kPatience), why);
  // To Gloo, this announces a message that nobody has asked for.
  const std::array<std::uint64_t, 25> junk = {1000, 1, 0, 0, 952, 0};
  ASSERT_EQ(send(stranger.get(), junk.data(), sizeof junk, MSG_NOSIGNAL), 200);
  EXPECT_TRUE(poll_until(Deadline(kPatience), [&] { return !ends[0]->error_text().empty(); }));
}

TEST_P(Connections, CuttingEndsAConnectThatWouldWaitForEver) {
  // Gloo's lower port waits to be called, and of UCX's ids the higher.
  const auto order = [&](int end) {
    const std::string address = ends[end]->address();
    return GetParam() == std::string("gloo") ? decode<std::uint16_t>(address.substr(2, 2))
                                             : ~decode<std::uint64_t>(address.substr(0, 8));
  };
  const int waiter = order(0) < order(1) ? 0 : 1;
  on_threads(2, [&](int role) {
    if (role == 0) {
      EXPECT_FALSE(ends[waiter]->connect(ends[1 - waiter]->address()));
    } else {
      std::this_thread::sleep_for(kMoment);
      ends[waiter]->abort();
    }
  });
}

}  // namespace
}  // namespace rankwise::test
