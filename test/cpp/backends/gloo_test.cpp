// What the transport promises, where Gloo by itself would not keep the promise.

#include <sys/socket.h>

#include "backends/transport/transport.h"
#include "init/modules.h"
#include "net/socket.h"
#include "ranks.h"

namespace rankwise::test {
namespace {

using backends::transport::Request;
using backends::transport::Wire;

Request::State outcome(Request& request) {
  Request::State state{};
  for (const Deadline deadline(kPatience); !deadline.passed();) {
    if ((state = request.wait()) != Request::Pending) break;
  }
  return state;
}

class Gloo : public testing::Test {
 protected:
  void connect() {
    on_threads(2, [&](int end) { EXPECT_TRUE(ends[end]->connect(ends[1 - end]->address())); });
  }

  std::array<std::unique_ptr<Wire>, 2> ends = {init::start_transport("gloo", "127.0.0.1")->open(),
                                               init::start_transport("gloo", "127.0.0.1")->open()};
  std::vector<std::byte> data = std::vector(100, std::byte{7});
  std::vector<std::byte> room = std::vector(100, std::byte{0});
};

TEST_F(Gloo, AWaitEndsWithoutHarmingTheRequest) {
  connect();
  const auto receive = ends[1]->receive(0, room);
  EXPECT_EQ(receive->wait(), Request::Pending);
  EXPECT_EQ(outcome(*ends[0]->send(0, data)), Request::Done);
  EXPECT_EQ(outcome(*ends[0]->flush()), Request::Done);
  ends[0]->cut();
  EXPECT_TRUE(receive->settle());
  EXPECT_EQ(room, data);
}

TEST_F(Gloo, AMessageLongerThanItsReceiveOnlyBreaksTheWire) {
  connect();
  const auto receive = ends[1]->receive(0, std::span(room).first(10));
  const auto send = ends[0]->send(0, data);
  EXPECT_EQ(outcome(*receive), Request::Broken);
  EXPECT_EQ(room[10], std::byte{0});
  EXPECT_FALSE(ends[1]->trouble().empty());
}

TEST_F(Gloo, AStrangerOnlyBreaksTheWire) {
  const std::string address = ends[0]->describe(ends[0]->address());
  const int port = std::stoi(address.substr(address.rfind(' ') + 1));
  std::string why;
  const Fd stranger = net::connect_to({"127.0.0.1", port}, Deadline(kPatience), why);
  // To Gloo, this announces a message that nobody has asked for.
  const std::array<std::uint64_t, 25> junk = {1000, 1, 0, 0, 952, 0};
  ASSERT_EQ(send(stranger.get(), junk.data(), sizeof junk, MSG_NOSIGNAL), 200);
  EXPECT_TRUE(poll_until(Deadline(kPatience), [&] { return !ends[0]->trouble().empty(); }));
}

TEST_F(Gloo, CuttingEndsAConnectThatWouldWaitForEver) {
  // Gloo's lower address waits to be called.
  const auto port = [&](int end) { return ends[end]->address().substr(2, 2); };
  const auto little = [&](int end) { return decode<std::uint16_t>(port(end)); };
  const int waiter = little(0) < little(1) ? 0 : 1;
  on_threads(2, [&](int role) {
    if (role == 0) {
      EXPECT_FALSE(ends[waiter]->connect(ends[1 - waiter]->address()));
    } else {
      std::this_thread::sleep_for(kMoment);
      ends[waiter]->cut();
    }
  });
}

}  // namespace
}  // namespace rankwise::test
