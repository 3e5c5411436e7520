// The GPU path against the doubles, with threads as ranks, so that the sanitizers see it. The
// Python tests cover every call, and run on real GPUs too.

#include <cuda.h>

#include <random>
#include <semaphore>

#include "../double/machine.h"
#include "ranks.h"

namespace rankwise::test {
namespace {

/// Floats on a pretended GPU, with a stream of their own.
class Floats {
 public:
  Floats(int device, std::size_t count, float value)
      : buffer_(Buffer(fake::allocate(count * sizeof(float), false), count, DType::Float32)
                    .on_gpu(device, &stream_)) {
    fill(value);
  }
  ~Floats() {
    stream_.synchronize();
    fake::release(buffer_.data);
  }
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;

  const Buffer& buffer() const { return buffer_; }
  fake::Stream& stream() { return stream_; }

  void fill(float value) {
    stream_.enqueue([this, value] { std::ranges::fill(values(), value); });
  }

  /// The last element, as the stream's next work sees it.
  float read() {
    float seen = 0;
    stream_.enqueue([&] { seen = values().back(); });
    stream_.synchronize();
    return seen;
  }

 private:
  std::span<float> values() const {
    return {reinterpret_cast<float*>(fake::resolve(buffer_.data, buffer_.bytes())), buffer_.count};
  }

  fake::Stream stream_;
  Buffer buffer_;
};

class Gpus : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, Gpus, testing::Values("auto", "nccl", "tcp"));

TEST_P(Gpus, CallsTakeTheirPlaceInTheStream) {
  on_ranks(3, GetParam(), [](const Group& group) {
    Floats x(group.rank(), 1000, 0);
    for (int turn = 0; turn < 30; ++turn) {
      x.fill(turn + group.rank());
      if (turn % 2 == 0) group.all_reduce(x.buffer());
      if (turn % 2 == 1) group.start(Op::all_reduce(x.buffer())).wait();
      group.broadcast(x.buffer(), turn % 3);
      EXPECT_EQ(x.read(), 3 * turn + 3);
      int one = 1;
      if (turn % 7 == 0) group.all_reduce({&one, 1});
    }
  });
}

TEST_P(Gpus, MessagesCrossInABatchBesideOnesOnTheHost) {
  on_ranks(2, GetParam(), [](const Group& group) {
    const int other = 1 - group.rank();
    Floats mine(group.rank(), 5000, group.rank());
    Floats theirs(group.rank(), 5000, -1);
    theirs.read();
    const Buffer landing = theirs.buffer().on_gpu(group.rank(), &mine.stream());
    const int rank = group.rank();
    int heard = -1;
    const std::array ops = {Op::recv(landing, other), Op::send({&rank, 1}, other, 9),
                            Op::send(mine.buffer(), other), Op::recv({&heard, 1}, other, 9)};
    std::vector<int> senders;
    for (const Work& work : group.batch_p2p(ops)) senders.push_back(work.wait_on(&theirs.stream()));
    EXPECT_EQ(senders, (std::vector{other, -1, -1, other}));
    EXPECT_EQ(theirs.read(), other);
    EXPECT_EQ(heard, other);
  });
}

TEST_P(Gpus, ThePerThreadStreamIsTheCallers) {
  on_ranks(2, GetParam(), [](const Group& group) {
    Floats x(group.rank(), 10, 1);
    x.read();
    group.all_reduce(x.buffer().on_gpu(group.rank(), CU_STREAM_PER_THREAD));
    fake::Stream::of(CU_STREAM_PER_THREAD).synchronize();
    EXPECT_EQ(x.read(), 2);
  });
}

TEST_P(Gpus, BuffersInDifferentPlacesAreRefused) {
  on_ranks(1, GetParam(), [](const Group& group) {
    const Floats x(0, 1, 1);
    const Floats on_another_stream(0, 1, 1);
    float on_host = 0;
    EXPECT_TRUE(fails<std::invalid_argument>(
        [&] {
          group.all_reduce(x.buffer(), {&on_host, 1});
        },
        {"on cuda:0", "in host memory"}));
    EXPECT_TRUE(fails<std::invalid_argument>(
        [&] { group.all_reduce(x.buffer(), on_another_stream.buffer()); }, {"different streams"}));
    group.barrier();
  });
}

TEST(Nccl, TheHostRunsAheadAndAWorkIsDoneOnlyWithTheGpu) {
  on_ranks(2, "nccl", [](const Group& group) {
    std::binary_semaphore gate(0);
    Floats x(group.device().value(), 4, 1);
    x.stream().enqueue([&] { gate.acquire(); });
    for (int turn = 0; turn < 9; ++turn) group.all_reduce(x.buffer());
    const Work last = group.enqueue(Op::all_reduce(x.buffer()));
    EXPECT_TRUE(fails<TimeoutError>([&] { last.wait(kMoment); }, {"still running"}));
    gate.release();
    group.barrier();
    EXPECT_TRUE(last.done());
    EXPECT_EQ(x.read(), 1024);
  });
}

TEST(Nccl, AnAbortAtAnyMomentFreesEveryStream) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 10; ++trial) {
    const std::chrono::microseconds delay(random() % 20'000);
    on_ranks(3, "auto", [&](const Group& group) {
      Floats x(group.rank(), 1000, 0);
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(delay);
        if (group.rank() == 1) group.abort("enough");
      });
      const auto busy = [&] {
        for (;;) {
          group.all_reduce(x.buffer());
          group.start(Op::broadcast(x.buffer())).wait();
        }
      };
      EXPECT_EQ(thrown<AbortedError>(busy).ranks(), std::vector{1});
      group.close();
    });
  }
}

}  // namespace
}  // namespace rankwise::test
