// Also cross-compiled by test/arm_kernels.sh, so it links to nothing but the kernels.

#include "kernels/copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "kernels/isa_dispatch.h"

namespace rankwise::test {
namespace {

using kernels::WriteMode;

TEST(Copy, MovesExactlyItsRangeAtAnyAlignment) {
  std::mt19937 random(7);
  const auto noise = [&] {
    std::vector<std::byte> bytes(1500);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() % 255 + 1);
    return bytes;
  };
  for (const kernels::InstructionSet& set : kernels::instruction_sets()) {
    for (int trial = 0; trial < 2000; ++trial) {
      const std::size_t size = random() % (trial % 8 < 4 ? 200 : 1300);
      const std::size_t from = random() % 130;
      const std::size_t to = random() % 130;
      const WriteMode mode = trial % 2 == 0 ? WriteMode::Cached : WriteMode::Streamed;
      const bool consumes = trial % 4 < 2;
      SCOPED_TRACE(testing::Message() << set.name << ", trial " << trial);

      const auto original = noise();
      auto source = original;
      auto target = noise();
      auto expected = target;
      std::copy_n(&source[from], size, &expected[to]);
      set.copy(&target[to], &source[from], size, mode, consumes ? &source[from] : nullptr);
      ASSERT_EQ(target, expected);
      if (consumes) std::copy_n(&original[from], size, &source[from]);
      ASSERT_EQ(source, original);
    }
  }
}

TEST(Copy, PostedBytesAreConsumedWhole) {
  std::mt19937 random(8);
  for (std::size_t size = 0; size < 1200; ++size) {
    std::vector<std::byte> sent(size);
    for (std::byte& byte : sent) byte = static_cast<std::byte>(random() % 255 + 1);
    std::vector<std::byte> shared(size);
    std::vector<std::byte> received(size);
    kernels::copy_and_demote(shared.data(), sent.data(), size);
    kernels::copy_and_take_ownership(received.data(), shared.data(), size);
    ASSERT_EQ(received, sent);
  }
}

}  // namespace
}  // namespace rankwise::test
