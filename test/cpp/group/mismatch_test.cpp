// What keeps the ranks' calls from pairing wrongly: shapes, refusals and the order of threads.

#include <latch>
#include <map>
#include <random>

#include "backends/interface/shape.h"
#include "ranks.h"

namespace rankwise::test {
namespace {

using Dimensions = std::vector<std::int64_t>;

TEST(ShapeCode, TellsShapesApartAndShowsThem) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::map<std::uint64_t, Dimensions> seen;
  for (int turn = 0; turn < 20'000; ++turn) {
    Dimensions shape(random() % 6);
    for (std::int64_t& length : shape) length = 1 + random() % (1U << random() % 12);
    const std::uint64_t code = backends::shape_code(shape);
    std::erase(shape, 1);
    ASSERT_EQ(code == 0, shape.size() < 2);
    ASSERT_EQ(code >> backends::kShapeBits, 0);
    if (code != 0) {
      ASSERT_EQ(seen.emplace(code, shape).first->second, shape);
    }
  }
  const auto shown = [](const Dimensions& shape) {
    return backends::describe_shape(backends::shape_code(shape));
  };
  EXPECT_EQ(shown({32, 3, 1, 224, 224}), " of shape (32, 3, 224, 224)");
  EXPECT_EQ(shown({3, 0, 2}), "");
  EXPECT_TRUE(shown({std::int64_t{1} << 40, 2}).starts_with(" of a shape with checksum"));
}

/// The call must throw that error, with the text in its message, and blame the rank.
template <class Kind, class Call>
void expect_error(int rank, std::string_view text, Call call) {
  try {
    call();
    ADD_FAILURE() << "it did not throw";
  } catch (const Kind& error) {
    EXPECT_EQ(error.ranks(), std::vector{rank}) << error.what();
    EXPECT_NE(std::string_view(error.what()).find(text), std::string_view::npos) << error.what();
  }
}

class Mismatches : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Backends, Mismatches, kBackends);

TEST_P(Mismatches, ComparesShapes) {
  on_ranks(3, GetParam(), [](const Group& group) {
    std::vector<float> x(6, 1);
    const Dimensions wide{2, 3};
    const Dimensions tall{3, 2};
    const Dimensions wrong{4, 2};
    EXPECT_THROW(group.all_reduce(Buffer(x).with_shape(wrong)), std::invalid_argument);
    group.all_reduce(group.rank() == 0 ? Buffer(x) : Buffer(x).with_shape(wide));
    EXPECT_EQ(x[5], 3);
    expect_error<MismatchError>(1, "(3, 2)", [&] {
      group.all_reduce(Buffer(x).with_shape(group.rank() == 1 ? tall : wide));
    });
    EXPECT_EQ(x[5], 3);
  });
}

TEST_P(Mismatches, ComparesVariants) {
  on_ranks(3, GetParam(), [](const Group& group) {
    std::vector<int> x(2);
    Op op = Op::all_reduce(x);
    op.variant = group.rank() == 2 ? Op::Averaged : 0;
    expect_error<MismatchError>(2, "then averaged", [&] { group.run(op); });
  });
}

TEST_P(Mismatches, ARefusedCallIsNotPairedWithTheNext) {
  on_ranks(3, GetParam(), [](const Group& group) {
    std::vector<float> x(4);
    const Work earlier = group.start(Op::barrier());
    group.refuse("all of them do");
    group.all_reduce(x);
    earlier.wait();
    if (group.rank() == 2) {
      EXPECT_THROW(group.all_reduce(x, ReduceOp::Bor), DTypeError);
    }
    expect_error<MismatchError>(2, "does not apply", [&] { group.all_reduce(x); });
  });
}

TEST_P(Mismatches, ThreadsThatOverlapFailTheGroup) {
  std::latch failed(2);
  on_ranks(2, GetParam(), [&](const Group& group) {
    const auto call = [&](int) {
      expect_error<MismatchError>(0, "group for each", [&] { group.barrier(); });
    };
    if (group.rank() == 0) on_threads(2, call);
    failed.arrive_and_wait();
    call(0);
  });
}

TEST_P(Mismatches, ThreadsMayOverlapIfTheCallerOrdersThem) {
  on_ranks(2, GetParam(), [](const Group& group) {
    on_threads(2, [&](int) {
      for (int turn = 0; turn < 50; ++turn) group.run({.ordered = true});
    });
    EXPECT_EQ(group.history().back().number, 100);
  });
}

TEST_P(Mismatches, ShortSendsReturnAndCancelledReceivesLoseNone) {
  constexpr int kMessages = 2000;
  on_ranks(2, GetParam(), [](const Group& group) {
    const int other = 1 - group.rank();
    for (int number = 0; number < kMessages; ++number) group.send({&number, 1}, other);
    group.barrier();
    if (group.rank() == 1) return;
    for (int number = 0; number < kMessages; ++number) {
      int got = -1;
      const Work work = group.irecv({&got, 1}, other);
      ASSERT_TRUE(work.cancel());
      EXPECT_THROW(work.wait(), AbortedError);
      group.recv({&got, 1}, other);
      ASSERT_EQ(got, number);
    }
  });
}

TEST(Parts, RefusesBytesThatAreNoWholeElements) {
  on_ranks(1, "shm", [](const Group& group) {
    Parts<std::vector<int>> parts;
    const Op op{
        .kind = OpKind::AllGatherObject, .input = std::string_view("12345"), .inbox = &parts};
    expect_error<MismatchError>(0, "elements of 4 bytes", [&] { group.run(op); });
  });
}

}  // namespace
}  // namespace rankwise::test
