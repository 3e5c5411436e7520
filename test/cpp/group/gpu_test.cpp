// The GPU path from C++. On its own the program runs on the doubles, with threads as ranks, so that
// the sanitizers see it. Under a launcher each process is one rank, as ./dev test-gpu has it.

#include <numeric>
#include <random>
#include <semaphore>

#include "gpu_memory.h"
#include "ranks.h"

namespace rankwise::test {
namespace {

/// Runs `body` on every rank. Under a launcher, that decides how many there are.
void on_gpus(int size, const std::string& backend, const std::function<void(const Group&)>& body) {
  const auto with_context = [&](const Group& group) {
    const GpuContext context(group.local_rank());
    body(group);
  };
  if (std::getenv("WORLD_SIZE") == nullptr) return on_ranks(size, backend, with_context);
  const Group group({.backend = backend, .timeout = kPatience});
  with_context(group);
  group.close();
}

float sum_of_ranks(const Group& group) { return group.size() * (group.size() - 1) / 2.0F; }

std::vector<float> counting(int first, int count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class Gpus : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, Gpus, testing::Values("auto", "nccl", "tcp"));

TEST_P(Gpus, EveryCollectiveGivesTheRightValues) {
  on_gpus(3, GetParam(), [](const Group& group) {
    const int rank = group.rank();
    const int size = group.size();
    const int last = size - 1;
    const GpuStream stream;
    Floats one(stream, 1);
    Floats all(stream, size);
    Floats other(stream, size);

    group.all_gather(one.fill(rank), all.fill(-1));
    EXPECT_EQ(all.read(), counting(0, size));
    group.gather(one.fill(rank + 5), all.buffer(), last);
    EXPECT_EQ(all.read(), counting(rank == last ? 5 : 0, size));
    group.scatter(all.buffer(), one.fill(-1), last);
    EXPECT_EQ(one.last(), rank + 5);
    group.broadcast(one.buffer(), last);
    EXPECT_EQ(one.last(), last + 5);
    group.reduce(all.fill(rank), other.fill(-1), last, ReduceOp::Max);
    EXPECT_EQ(other.last(), rank == last ? last : -1);
    group.reduce_scatter(all.write(counting(rank, size)), one.buffer());
    EXPECT_EQ(one.last(), sum_of_ranks(group) + size * rank);
    group.all_to_all(all.write(counting(10 * rank, size)), other.buffer());
    EXPECT_EQ(other.last(), 10 * last + rank);
    group.all_to_all(all.buffer(), all.buffer());
    EXPECT_EQ(all.read(), other.read());

    const Group half = group.split(rank % 2).value();
    half.all_reduce(one.fill(1));
    EXPECT_EQ(one.last(), half.size());
  });
}

/// Puts each rank's part at its place in one array.
class KnownParts final : public Inbox {
 public:
  KnownParts(const Buffer& whole, std::size_t count)
      : whole_(whole), bytes_(count * sizeof(float)) {}

  void* allocate(int index, std::size_t bytes) override {
    if (bytes != bytes_) throw MismatchError("whose output for it has " + std::to_string(bytes_));
    return static_cast<std::byte*>(whole_.data) + index * bytes_;
  }
  std::optional<std::size_t> expected_bytes(int /*index*/) const override { return bytes_; }

 private:
  Buffer whole_;
  std::size_t bytes_;
};

TEST_P(Gpus, PartsOfKnownSizesArriveInPlaceAndAnotherSizeIsAMismatch) {
  on_gpus(3, GetParam(), [](const Group& group) {
    const GpuStream stream;
    Floats all(stream, group.size());
    const Buffer whole = all.write(counting(10 * group.rank(), group.size()));
    std::vector<ConstBuffer> parts;
    parts.reserve(group.size());
    for (int rank = 0; rank < group.size(); ++rank) {
      parts.push_back(ConstBuffer(static_cast<float*>(whole.data) + rank, 1, DType::Float32)
                          .on_gpu(stream.device(), stream.handle()));
    }
    KnownParts inbox(whole, 1);
    group.run(Op::all_to_all_v(parts, inbox));
    EXPECT_EQ(all.read().front(), group.rank());
    EXPECT_EQ(all.last(), 10 * (group.size() - 1) + group.rank());

    group.barrier();
    if (group.rank() == 1) parts.front().count = 0;
    const auto send_too_little = [&] {
      group.run(Op::all_to_all_v(parts, inbox));
      group.barrier();
    };
    EXPECT_TRUE(fails<MismatchError>(send_too_little, {"sends 0 bytes", "output for it has 4"}));
  });
}

TEST_P(Gpus, CallsTakeTheirPlaceInTheStream) {
  on_gpus(3, GetParam(), [](const Group& group) {
    const GpuStream stream;
    Floats x(stream, 1000);
    for (int turn = 0; turn < 30; ++turn) {
      x.fill(turn + group.rank());
      if (turn % 2 == 0) group.all_reduce(x.buffer());
      if (turn % 2 == 1) group.start(Op::all_reduce(x.buffer())).wait();
      group.broadcast(x.buffer(), turn % group.size());
      EXPECT_EQ(x.last(), group.size() * turn + sum_of_ranks(group));
      int one = 1;
      if (turn % 7 == 0) group.all_reduce({&one, 1});
    }
  });
}

TEST_P(Gpus, MessagesCrossInABatchBesideOnesOnTheHost) {
  on_gpus(2, GetParam(), [](const Group& group) {
    const int rank = group.rank();
    const int next = (rank + 1) % group.size();
    const int previous = (rank + group.size() - 1) % group.size();
    const GpuStream stream;
    const GpuStream reader;
    Floats mine(stream, 5000);
    Floats theirs(reader, 5000);
    theirs.fill(-1);
    theirs.read();
    const Buffer landing = theirs.buffer().on_gpu(stream.device(), stream.handle());
    int heard = -1;
    const std::array ops = {Op::recv(landing, previous), Op::send({&rank, 1}, next, 9),
                            Op::send(mine.fill(rank), next), Op::recv({&heard, 1}, previous, 9)};
    std::vector<int> senders;
    for (const Work& work : group.batch_p2p(ops)) senders.push_back(work.wait_on(reader.handle()));
    EXPECT_EQ(senders, (std::vector{previous, -1, -1, previous}));
    EXPECT_EQ(theirs.last(), previous);
    EXPECT_EQ(heard, previous);
  });
}

TEST_P(Gpus, ThePerThreadStreamIsTheCallers) {
  on_gpus(2, GetParam(), [](const Group& group) {
    const GpuStream stream;
    Floats x(stream, 10);
    x.fill(1);
    x.read();
    group.all_reduce(x.buffer().on_gpu(stream.device(), CU_STREAM_PER_THREAD));
    check(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    EXPECT_EQ(x.last(), group.size());
  });
}

TEST_P(Gpus, BuffersInDifferentPlacesAreRefused) {
  on_gpus(1, GetParam(), [](const Group& world) {
    const Group group = world.split(world.rank()).value();
    const GpuStream stream;
    const GpuStream another;
    const Floats x(stream, 1);
    const Floats on_another_stream(another, 1);
    float on_host = 0;
    EXPECT_TRUE(fails<std::invalid_argument>(
        [&] {
          group.all_reduce(x.buffer(), {&on_host, 1});
        },
        {"on cuda:", "in host memory"}));
    EXPECT_TRUE(fails<std::invalid_argument>(
        [&] { group.all_reduce(x.buffer(), on_another_stream.buffer()); }, {"different streams"}));
    group.barrier();
  });
}

TEST(Nccl, TheHostRunsAheadAndAWorkIsDoneOnlyWithTheGpu) {
  on_gpus(2, "nccl", [](const Group& group) {
    const GpuStream stream;
    Floats x(stream, 4);
    group.all_reduce(x.fill(group.rank()), ReduceOp::Max);  // A first call waits for the GPU.
    x.fill(group.rank());
    std::binary_semaphore gate(0);
    const auto wait = [](void* closed) { static_cast<std::binary_semaphore*>(closed)->acquire(); };
    check(cuLaunchHostFunc(stream.handle(), wait, &gate));
    for (int turn = 0; turn < 9; ++turn) group.all_reduce(x.buffer(), ReduceOp::Max);
    const Work last = group.enqueue(Op::all_reduce(x.buffer(), ReduceOp::Max));
    EXPECT_TRUE(fails<TimeoutError>([&] { last.wait(kMoment); }, {"still running"}));
    gate.release();
    group.barrier();
    EXPECT_TRUE(last.done());
    EXPECT_EQ(x.last(), group.size() - 1);
  });
}

TEST(Nccl, AnAbortAtAnyMomentFreesEveryStream) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 10; ++trial) {
    const std::chrono::microseconds delay(random() % 20'000);
    on_gpus(3, trial % 2 == 0 ? "auto" : "nccl", [&](const Group& group) {
      const GpuStream stream;
      Floats x(stream, 1000);
      x.fill(0);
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
