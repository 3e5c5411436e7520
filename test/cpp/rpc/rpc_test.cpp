#include "rankwise/rpc.h"

#include <atomic>
#include <latch>

#include "net/clients.h"
#include "ranks.h"
#include "rankwise/detail/agent.h"
#include "rpc/outgoing_message.h"

namespace rankwise::test {
namespace {

using detail::Node;

/// The public calls, on a job of one worker that calls itself.
class Rpc : public testing::Test {
 protected:
  void SetUp() override {
    rpc::register_handler("echo", [](std::string_view bytes) { return std::string(bytes); });
    rpc::init_rpc("self", {.group = Group({.world_size = 1}),
                           .timeout = kPatience,
                           .threads = 2,
                           .max_message_bytes = 8 << 20});
  }
  void TearDown() override { rpc::join_rpc(); }
};

TEST_F(Rpc, CarriesAnyBytesFromManyThreads) {
  EXPECT_EQ(rpc::worker_names(), std::vector<std::string>{"self"});
  on_threads(4, [](int thread) {
    for (const std::size_t size : {0, 1, 65'000, 65'536, 65'537, 200'000, 5'000'000}) {
      std::string bytes(size, '\0');
      for (std::size_t i = 0; i < size; i += 97) bytes[i] = static_cast<char>(i + thread);
      auto later = rpc::rpc_async("self", "echo", bytes);
      EXPECT_TRUE(rpc::rpc_sync("self", "echo", bytes) == bytes) << size;
      EXPECT_TRUE(later.get() == bytes) << size;
    }
  });
}

TEST_F(Rpc, ErrorsLeaveItUsable) {
  rpc::register_handler("fail", [](std::string_view) -> std::string { throw Error("no good"); });
  rpc::register_handler("big", [](std::string_view) { return std::string(9 << 20, 'x'); });
  EXPECT_TRUE(fails<rpc::RemoteError>([&] { rpc::rpc_sync("self", "fail"); },
                                      {"on worker \"self\": no good"}));
  EXPECT_TRUE(
      fails<rpc::RemoteError>([&] { rpc::rpc_async("self", "other").get(); }, {"no such handler"}));
  EXPECT_TRUE(
      fails<rpc::RemoteError>([&] { rpc::rpc_sync("self", "big"); }, {"max_message_bytes"}));
  EXPECT_THROW(rpc::rpc_sync("self", "echo", std::string(9 << 20, 'x')), std::invalid_argument);
  EXPECT_THROW(rpc::rpc_sync("nobody", "echo"), std::invalid_argument);
  EXPECT_EQ(rpc::rpc_sync("self", "echo", "still"), "still");
}

TEST_F(Rpc, NestedCallsOutnumberTheThreads) {
  rpc::register_handler("peel", [](std::string_view bytes) {
    return bytes.empty() ? "" : rpc::rpc_sync("self", "peel", bytes.substr(1)) + bytes.front();
  });
  std::vector<std::future<std::string>> calls(8);
  for (auto& call : calls) call = rpc::rpc_async("self", "peel", "abcdef");
  for (auto& call : calls) EXPECT_EQ(call.get(), "fedcba");
}

TEST_F(Rpc, SyncWaitsForACallThatHasTimedOutAndForWhatItStarts) {
  std::latch gate(1);
  std::atomic<int> runs = 0;
  rpc::register_handler("late", [&](std::string_view more) {
    gate.wait();
    if (!more.empty()) rpc::rpc_async("self", "late", more.substr(1));
    return std::to_string(++runs);
  });
  rpc::rpc_sync("self", "echo");
  EXPECT_THROW(rpc::rpc_sync("self", "late", "12345", Seconds{0.01}), TimeoutError);
  gate.count_down();
  rpc::sync_rpc();
  EXPECT_EQ(runs, 6);
}

TEST(Agent, AWorkerThatClosesFailsItsCallersByName) {
  on_ranks(3, "shm", [](const Group& group) {
    detail::Agent agent("w" + std::to_string(group.rank()), {.group = group});
    if (group.rank() == 1) {
      for (int caller = 0; caller < 2; ++caller) ASSERT_TRUE(agent.node().take());
      return agent.close();
    }
    const detail::Call call = agent.call(1, "any", {{"bytes"}}, kPatience);
    call.wait();
    EXPECT_TRUE(fails<PeerLostError>([&] { call.take(); }, {"lost worker \"w1\" (rank 1)"}));
    EXPECT_TRUE(fails<PeerLostError>([&] { agent.sync(kPatience); }, {"lost worker \"w1\""}));
  });
}

TEST(Node, HangsUpOnAMessageOverItsLimit) {
  Node small({"token", 1 << 20, 1});
  Node large({"token", 1 << 30, 1});
  const int port = small.listen("127.0.0.1", 0);
  const auto half = std::make_shared<std::string>(600'000, 'x');
  const detail::Link link = large.connect("127.0.0.1", port, "it", 5, kPatience);
  const detail::Call call = large.call({{link, {{*half, *half}, half}}}, "any", kPatience).front();
  call.wait();
  EXPECT_TRUE(fails<PeerLostError>([&] { call.take(); }, {"lost it"}));
}

TEST(Node, TakesNothingFromAClientWithoutTheToken) {
  Node node({"token", 1 << 20, 1});
  const int port = node.listen("127.0.0.1", 0);
  const RawSocket stranger = RawSocket::to(port);
  stranger.send(framed(net::FrameKind::Part, "bytes") +
                framed(net::FrameKind::Notification, encode(rpc::MessageHeader{})));
  stranger.await_end();
  EXPECT_EQ(node.wait_until_idle(kPatience), 0U);
}

}  // namespace
}  // namespace rankwise::test
