// Also cross-compiled by test/arm_kernels.sh, so it links to nothing but the kernels.

#include "kernels/reduce.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cfenv>
#include <functional>
#include <numeric>
#include <random>

#include "kernels/isa_dispatch.h"
#include "kernels/reference.h"
#include "rankwise/runtime.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace rankwise::test {
namespace {

using kernels::Kernel;
using Random = std::mt19937_64;
using enum ReduceOp;

constexpr std::array kOps = {Sum, Avg, Prod, Min, Max, Band, Bor, Bxor};

/// Floats are mostly near 1, where sums round and order matters, with edge cases among them.
std::uint64_t random_part(const Format& format, Random& random) {
  const std::uint64_t bits = random();
  const std::uint64_t choice = random() % 32;
  if (format.dtype == DType::Bool) return choice < 8 ? bits : bits % 2;
  const std::uint64_t sign = format.sign();
  if (format.mantissa == 0) {
    const std::array<std::uint64_t, 5> edges = {0, 1, sign - 1, sign, ~std::uint64_t{0}};
    return choice < edges.size() ? edges[choice] : bits;
  }
  const std::uint64_t infinity = format.infinity();
  const std::uint64_t fraction = bits & (sign - 1 - infinity);
  const std::array edges = {std::uint64_t{0},         fraction, infinity - 1, infinity,
                            infinity | fraction | 1U, bits};
  const std::uint64_t exponent = (infinity >> format.mantissa) / 2 - 3 + choice % 7;
  return (bits & sign) |
         (choice < edges.size() ? edges[choice] : exponent << format.mantissa | fraction);
}

std::vector<Bytes> random_sources(const Format& format, std::size_t sources, std::size_t count,
                                  Random& random) {
  std::vector<Bytes> all(sources, Bytes(count * format.dtype.size()));
  for (Bytes& source : all) {
    for (std::size_t at = 0; at < source.size(); at += format.part_size()) {
      const std::uint64_t part = random_part(format, random);
      std::memcpy(&source[at], &part, format.part_size());
    }
  }
  return all;
}

/// Bit for bit, except that any NaN matches any other: processors differ in which one they keep.
testing::AssertionResult same(const Format& format, const std::byte* got, const Bytes& want) {
  const auto is_nan = [&](std::uint64_t bits) {
    return format.mantissa > 0 && (bits & ~format.sign()) > format.infinity();
  };
  if (want.empty() || std::memcmp(got, want.data(), want.size()) == 0) {
    return testing::AssertionSuccess();
  }
  for (std::size_t at = 0; at < want.size(); at += format.part_size()) {
    std::uint64_t a = 0;
    std::uint64_t b = 0;
    std::memcpy(&a, got + at, format.part_size());
    std::memcpy(&b, &want[at], format.part_size());
    if (a != b && !(is_nan(a) && is_nan(b))) {
      return testing::AssertionFailure()
             << "byte " << at << " of " << want.size() << " has bits " << a << ", not " << b;
    }
  }
  return testing::AssertionSuccess();
}

using Runner = std::function<void(const kernels::Reduction&)>;

Bytes run(const Runner& kernel, DType dtype, const std::vector<Bytes>& sources, int divisor) {
  std::vector<const std::byte*> pointers(sources.size());
  std::ranges::transform(sources, pointers.begin(), [](const Bytes& b) { return b.data(); });
  Bytes out(sources[0].size());
  kernel({pointers.data(), static_cast<int>(pointers.size()), out.size() / dtype.size(), out.data(),
          nullptr, divisor});
  return out;
}

void for_each_pair(const std::function<void(const Format&, ReduceOp)>& body) {
  for (const Format& format : kFormats) {
    for (const ReduceOp op : kOps) {
      SCOPED_TRACE(testing::Message() << "DType::Code " << format.dtype.code() << ", ReduceOp "
                                      << static_cast<int>(op));
      if (format.allows(op)) body(format, op);
    }
  }
}

/// A page with an unreadable one after it, so that even a read past the end is caught.
class Fenced {
 public:
  Fenced() {
    if (start_ == MAP_FAILED || mprotect(start_, size_, PROT_READ | PROT_WRITE) != 0) {
      throw std::runtime_error("cannot map a fenced page");
    }
  }
  ~Fenced() { munmap(start_, 2 * size_); }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;

  /// Copies `bytes` to `gap` bytes before the fence, with filler on both sides.
  std::byte* place(const Bytes& bytes, std::size_t gap) {
    std::byte* fence = static_cast<std::byte*>(start_) + size_;
    after_ = {fence - gap, gap};
    before_ = {after_.data() - bytes.size() - kMargin, kMargin};
    std::fill(before_.data(), fence, kFiller);
    std::ranges::copy(bytes, before_.data() + kMargin);
    return before_.data() + kMargin;
  }

  bool filler_is_intact() const {
    const auto is_filler = [](std::byte byte) { return byte == kFiller; };
    return std::ranges::all_of(before_, is_filler) && std::ranges::all_of(after_, is_filler);
  }

 private:
  static constexpr std::size_t kMargin = 64;
  static constexpr std::byte kFiller{0xa5};

  std::size_t size_ = sysconf(_SC_PAGESIZE);
  void* start_ = mmap(nullptr, 2 * size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::span<std::byte> before_;
  std::span<std::byte> after_;
};

constexpr std::size_t kMaxSources = 5;
using Pages = std::array<Fenced, kMaxSources + 2>;

/// One call, with its alignments and its aliasing drawn at random.
void check_call(const Runner& kernel, const Format& format, ReduceOp op, std::size_t source_count,
                std::size_t count, Pages& pages, Random& random) {
  std::vector<Bytes> contents = random_sources(format, source_count, count, random);
  const int divisor = 1 + static_cast<int>(random() % 7);
  const Bytes want = format.reduce(op, contents, divisor);
  contents.resize(source_count + 2, Bytes(want.size(), std::byte{0x5a}));
  std::vector<std::byte*> buffers(contents.size());
  for (std::size_t i = 0; i < contents.size(); ++i) {
    buffers[i] = pages[i].place(contents[i], random() % 2 == 0 ? 0 : random() % 64);
  }
  const auto source_or = [&](std::size_t own) {
    return buffers[random() % 2 == 0 ? own : random() % source_count];
  };
  std::byte* out = source_or(source_count);
  std::byte* copy = random() % 3 == 0 ? nullptr : source_or(source_count + 1);

  kernel({buffers.data(), static_cast<int>(source_count), count, out, copy, divisor});

  for (std::size_t i = 0; i < contents.size(); ++i) {
    const bool written = buffers[i] == out || buffers[i] == copy;
    ASSERT_TRUE(same(format, buffers[i], written ? want : contents[i]))
        << "buffer " << i << " with " << source_count << " sources";
    ASSERT_TRUE(pages[i].filler_is_intact()) << "buffer " << i << " of " << count << " elements";
  }
}

/// Around one vector, one unrolled block, and two blocks with a vector, at every vector width.
std::vector<std::size_t> edge_counts(DType dtype) {
  std::vector<std::size_t> counts = {0, 1, 2, 3};
  for (const std::size_t bytes : {8, 16, 32, 64, 128, 256, 256 + 128, 512 + 64}) {
    const std::size_t count = bytes / dtype.size();
    if (count > 0) counts.insert(counts.end(), {count - 1, count, count + 1});
  }
  return counts;
}

class Kernels : public testing::TestWithParam<std::size_t> {
 protected:
  static Kernel find(DType dtype, ReduceOp op) {
    return kernels::instruction_sets()[GetParam()].find(dtype.code(), op);
  }

  /// Reduces one value per source, repeated so that it meets the unrolled loop and the tail.
  template <class T>
  static T reduce(DType dtype, ReduceOp op, std::initializer_list<T> values) {
    constexpr std::size_t kCount = 333;
    std::vector<Bytes> sources;
    for (const T value : values) {
      const std::vector<T> repeated(kCount, value);
      const auto bytes = std::as_bytes(std::span(repeated));
      sources.emplace_back(bytes.begin(), bytes.end());
    }
    const Bytes out = run(find(dtype, op), dtype, sources, static_cast<int>(values.size()));
    EXPECT_EQ(std::memcmp(out.data(), &out[sizeof(T)], out.size() - sizeof(T)), 0);
    T result{};
    std::memcpy(&result, out.data(), sizeof result);
    return result;
  }
};

INSTANTIATE_TEST_SUITE_P(, Kernels,
                         testing::Range<std::size_t>(0, kernels::instruction_sets().size()),
                         [](const auto& set) {
                           return std::string(kernels::instruction_sets()[set.param].name);
                         });

TEST_P(Kernels, ExistWhereTheOperatorApplies) {
  for (const ReduceOp op : kOps) {
    for (const Format& format : kFormats) {
      EXPECT_EQ(find(format.dtype, op) != nullptr, format.allows(op));
      EXPECT_EQ(kernels::can_reduce(format.dtype, op), format.allows(op));
    }
    EXPECT_EQ(find(DType::Opaque, op), nullptr);
    EXPECT_FALSE(kernels::can_reduce(DType::Opaque, op));
  }
  EXPECT_FALSE(kernels::can_reduce(DType::Int32, static_cast<ReduceOp>(kOps.size())));
}

TEST_P(Kernels, MatchTheReferenceAtAnyLengthAlignmentAndAliasing) {
  Random random(1);
  Pages pages;
  for_each_pair([&](const Format& format, ReduceOp op) {
    for (const std::size_t count : edge_counts(format.dtype)) {
      for (std::size_t sources = 1; sources <= kMaxSources; ++sources) {
        ASSERT_NO_FATAL_FAILURE(
            check_call(find(format.dtype, op), format, op, sources, count, pages, random));
      }
    }
  });
}

TEST_P(Kernels, HandleEvery16BitFloat) {
  Random random(2);
  std::vector<std::uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  const auto bytes = std::as_bytes(std::span(all));
  for (const Format& format : {kFormats[DType::Float16], kFormats[DType::BFloat16]}) {
    std::vector<Bytes> sources = {{bytes.begin(), bytes.end()}};
    const auto check = [&](ReduceOp op, int divisor) {
      const Bytes got = run(find(format.dtype, op), format.dtype, sources, divisor);
      EXPECT_TRUE(same(format, got.data(), format.reduce(op, sources, divisor)))
          << format.mantissa << " mantissa bits, ReduceOp " << static_cast<int>(op);
    };
    for (const int divisor : {1, 2, 3}) check(Avg, divisor);
    sources.push_back(random_sources(format, 1, all.size(), random)[0]);
    for (const ReduceOp op : {Sum, Prod, Min, Max}) check(op, 1);
  }
}

TEST_P(Kernels, ShortFloatsAccumulateInFloat32AndRoundOnce) {
  using Bits = std::uint16_t;
  // 2048 + 1 + 1 and 256 + 1 + 1: rounding after each step would lose both ones.
  EXPECT_EQ(reduce<Bits>(DType::Float16, Sum, {0x6800, 0x3c00, 0x3c00}), 0x6801);
  EXPECT_EQ(reduce<Bits>(DType::BFloat16, Sum, {0x4380, 0x3f80, 0x3f80}), 0x4381);
  // Ties go to the even neighbour.
  EXPECT_EQ(reduce<Bits>(DType::Float16, Sum, {0x6800, 0x3c00}), 0x6800);
  EXPECT_EQ(reduce<Bits>(DType::BFloat16, Sum, {0x4381, 0x3f80}), 0x4382);
  // The largest float16 overflows in a sum, but not on the way to an average.
  EXPECT_EQ(reduce<Bits>(DType::Float16, Sum, {0x7bff, 0x7bff}), 0x7c00);
  EXPECT_EQ(reduce<Bits>(DType::Float16, Avg, {0x7bff, 0x7bff}), 0x7bff);
}

TEST_P(Kernels, SumsGoFromFirstToLast) {
  EXPECT_EQ(reduce<float>(DType::Float32, Sum, {1, 1e30F, -1e30F}), 0);
  EXPECT_EQ(reduce<float>(DType::Float32, Sum, {1e30F, -1e30F, 1}), 1);
}

TEST_P(Kernels, NanWinsInMinAndMax) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  for (const ReduceOp op : {Min, Max}) {
    EXPECT_TRUE(std::isnan(reduce<float>(DType::Float32, op, {nan, 1, 2})));
    EXPECT_TRUE(std::isnan(reduce<float>(DType::Float32, op, {1, nan, 2})));
    EXPECT_TRUE(std::isnan(reduce<double>(DType::Float64, op, {1, 2, nan})));
    EXPECT_GT(reduce<std::uint16_t>(DType::Float16, op, {0, 0x7c01, 0}), 0x7c00);
    EXPECT_GT(reduce<std::uint16_t>(DType::BFloat16, op, {0, 0x7f81, 0}), 0x7f80);
  }
}

TEST_P(Kernels, BoolsStayZeroOrOne) {
  EXPECT_EQ(reduce<std::uint8_t>(DType::Bool, Sum, {1, 1, 1}), 1);
  EXPECT_EQ(reduce<std::uint8_t>(DType::Bool, Band, {2, 4}), 1);
  EXPECT_EQ(reduce<std::uint8_t>(DType::Bool, Bxor, {255, 1}), 0);
  EXPECT_EQ(reduce<std::uint8_t>(DType::Bool, Max, {128}), 1);
}

TEST_P(Kernels, IntegersWrap) {
  EXPECT_EQ(reduce<std::int8_t>(DType::Int8, Sum, {127, 1}), -128);
  EXPECT_EQ(reduce<std::uint16_t>(DType::UInt16, Prod, {65535, 65535}), 1);
  EXPECT_EQ(reduce<std::int64_t>(DType::Int64, Sum, {INT64_MAX, 1}), INT64_MIN);
  EXPECT_EQ(reduce<std::uint64_t>(DType::UInt64, Max, {UINT64_MAX, 1}), UINT64_MAX);
}

void flush_denormals() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 0x1080000);
#endif
}

bool denormals_are_flushed() {
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  const volatile float half = smallest_normal / 2;
  return half == 0;
}

TEST(Reduce, IgnoresTheCallersFloatModeAndRestoresIt) {
  Random random(3);
  for_each_pair([&](const Format& format, ReduceOp op) {
    const std::vector<Bytes> sources = random_sources(format, 2, 4000, random);
    const Bytes want = format.reduce(op, sources, 3);
    std::fenv_t usual;
    ASSERT_EQ(std::fegetenv(&usual), 0);
    flush_denormals();
    std::fesetround(FE_UPWARD);
    const Bytes got = run([&](const auto& job) { kernels::reduce(format.dtype, op, job); },
                          format.dtype, sources, 3);
    EXPECT_TRUE(denormals_are_flushed());
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    std::fesetenv(&usual);
    EXPECT_TRUE(same(format, got.data(), want));
  });
}

TEST(Reduce, StreamsItsCopyAtAnyLengthAlignmentAndAliasing) {
  Random random(4);
  Pages pages;
  for_each_pair([&](const Format& format, ReduceOp op) {
    const auto streamed = [&](kernels::Reduction job) {
      if (job.copy != nullptr) job.copy_mode = kernels::WriteMode::Streamed;
      kernels::reduce(format.dtype, op, job);
    };
    for (int round = 0; round < 100; ++round) {
      const std::size_t count = random() % 1500 / format.dtype.size();
      ASSERT_NO_FATAL_FAILURE(
          check_call(streamed, format, op, 1 + round % kMaxSources, count, pages, random));
    }
  });
}

TEST(Reduce, ReportsTheBestInstructionSet) {
  EXPECT_EQ(simd_level(), kernels::instruction_sets().front().name);
}

}  // namespace
}  // namespace rankwise::test
