// Also cross-compiled by test/arm_kernels.sh, so it links to nothing but the kernels.

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/isa_dispatch.h"

namespace rankwise::test {
namespace {

template <class To, class From>
std::vector<To> converted(const kernels::InstructionSet& set, DType::Code half,
                          const std::vector<From>& from) {
  std::vector<To> to(from.size());
  set.convert(half, sizeof(To) == 4, reinterpret_cast<const std::byte*>(from.data()),
              reinterpret_cast<std::byte*>(to.data()), from.size());
  return to;
}

TEST(Convert, EveryHalfComesBackAndTiesGoToEven) {
  std::vector<std::uint16_t> all(65539);  // Not a whole number of vectors.
  std::iota(all.begin(), all.end(), 0);
  for (const kernels::InstructionSet& set : kernels::instruction_sets()) {
    for (const auto& [half, one] : {std::pair{DType::Float16, 0x3c00}, {DType::BFloat16, 0x3f80}}) {
      SCOPED_TRACE(set.name);
      const auto wide = converted<float>(set, half, all);
      EXPECT_EQ(wide[one], 1.0F);
      const auto back = converted<std::uint16_t>(set, half, wide);
      for (const std::uint16_t bits : all) {
        ASSERT_TRUE(std::isnan(wide[bits]) ? std::isnan(wide[back[bits]]) : back[bits] == bits);
      }
      const std::vector ties = {std::midpoint(wide[one], wide[one + 1]),
                                std::midpoint(wide[one + 1], wide[one + 2])};
      const auto rounded = converted<std::uint16_t>(set, half, ties);
      EXPECT_EQ(rounded[0], one);
      EXPECT_EQ(rounded[1], one + 2);
    }
  }
}

}  // namespace
}  // namespace rankwise::test
