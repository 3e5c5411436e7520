#include "data.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace bench {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Inputs repeat after this many elements, so that filling and checking run at the speed of
/// memory. It is prime, so a misplaced chunk of any round size still shows.
constexpr std::size_t kPeriod = 4093;

constexpr int kUnwritten = 0xff;

std::uint32_t scramble(int rank, std::size_t index) {
  std::uint64_t x = (static_cast<std::uint64_t>(rank + 1) << 32 | index) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 29) * 0x9e3779b97f4a7c15;
  return x >> 32;
}

int input_value(const Cell& cell, int rank, std::size_t index) {
  const std::uint32_t noise = scramble(rank, index);
  const int turn = (rank + index) % cell.ranks;
  if (!cell.collective.reduces) return noise % 127;
  switch (cell.op.fold) {
    case Fold::Sum:
      // With more ranks than the type can count, they take turns to add something.
      if (turn >= cell.type.exact) return 0;
      return noise % (std::clamp((cell.type.exact - 1) / cell.ranks, 1, 1000) + 1);
    case Fold::Avg: {
      // Pairs of ranks stray from the mean in opposite directions, so the mean is whole.
      const int mean = 1 + scramble(-1, index) % std::clamp(cell.type.exact / cell.ranks, 1, 100);
      const int stray = (rank ^ 1) < cell.ranks ? scramble(rank / 2, index) % (mean + 1) : 0;
      return rank % 2 == 0 ? mean + stray : mean - stray;
    }
    case Fold::Prod:
      return turn < 4 ? 1 + noise % 3 : 1;
    default:
      return noise % 127;
  }
}

int combine(Fold fold, int a, int b) {
  switch (fold) {
    case Fold::Prod:
      return a * b;
    case Fold::Min:
      return std::min(a, b);
    case Fold::Max:
      return std::max(a, b);
    case Fold::Band:
      return a & b;
    case Fold::Bor:
      return a | b;
    case Fold::Bxor:
      return a ^ b;
    default:
      return a + b;
  }
}

int reduced_value(const Cell& cell, std::size_t index) {
  int result = input_value(cell, 0, index);
  for (int rank = 1; rank < cell.ranks; ++rank) {
    result = combine(cell.op.fold, result, input_value(cell, rank, index));
  }
  return cell.op.fold == Fold::Avg ? result / cell.ranks : result;
}

/// The bits of a whole number from 0 to `type.exact`.
std::uint64_t encode(const Type& type, int value) {
  if (!type.floating || value == 0) return value;
  if (type.size == 8) return std::bit_cast<std::uint64_t>(static_cast<double>(value));
  const auto single = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (type.size == 4) return single;
  if (type.name == "bfloat16") return single >> 16;
  constexpr std::uint32_t kBiasDifference = 127 - 15;
  return (single >> 13) - (kBiasDifference << 10);
}

/// One period of a sequence, from its element `first` on.
class Pattern {
 public:
  template <class Value>
  Pattern(const Type& type, std::size_t first, Value value)
      : element_(type.size), bytes_(kPeriod * type.size) {
    for (std::size_t i = 0; i < kPeriod; ++i) {
      const std::uint64_t bits = encode(type, value((first + i) % kPeriod));
      std::memcpy(&bytes_[i * element_], &bits, element_);
    }
  }

  void fill(std::byte* data, std::size_t count) const {
    for (std::size_t at = 0; at < count; at += kPeriod) {
      std::memcpy(data + at * element_, bytes_.data(), std::min(kPeriod, count - at) * element_);
    }
  }

  std::uint64_t count_differences(const std::byte* data, std::size_t count) const {
    std::uint64_t differences = 0;
    for (std::size_t at = 0; at < count; at += kPeriod) {
      const std::byte* actual = data + at * element_;
      const std::size_t length = std::min(kPeriod, count - at) * element_;
      if (std::memcmp(actual, bytes_.data(), length) == 0) continue;
      for (std::size_t i = 0; i < length; i += element_) {
        differences += std::memcmp(actual + i, &bytes_[i], element_) != 0;
      }
    }
    return differences;
  }

 private:
  std::size_t element_;
  std::vector<std::byte> bytes_;
};

Pattern input_of(const Cell& cell, int rank, std::size_t first) {
  return {cell.type, first, [&](std::size_t index) { return input_value(cell, rank, index); }};
}

}  // namespace

Buffers::Memory Buffers::allocate(std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  void* memory = std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage);
  if (memory == nullptr) {
    throw std::runtime_error(fmt::format("cannot allocate {} bytes; choose a lower -e", bytes));
  }
  return {static_cast<std::byte*>(memory), std::free};
}

Buffers::Buffers(std::size_t bytes, const std::function<Memory(std::size_t)>& source)
    : input_(source(bytes)), output_(source(bytes)) {
  // Pages that were never written are all one page, which copy() would find in the cache.
  std::memset(input_.get(), kUnwritten, bytes);
}

void Buffers::prepare(const Cell& cell, int rank, int root) {
  const Pattern mine = input_of(cell, rank, 0);
  const bool is_broadcast = cell.collective.kind == Kind::Broadcast;
  if (cell.in_place || (is_broadcast && rank == root)) return mine.fill(output(), cell.count);
  if (!is_broadcast) mine.fill(input_.get(), cell.input_count());
  std::memset(output(), kUnwritten, cell.output_count() * cell.type.size);
}

void Buffers::rewrite(const Cell& cell, int rank, int root) {
  if (!cell.sends(rank, root)) return;
  const bool in_place = cell.in_place || cell.collective.kind == Kind::Broadcast;
  std::memset(in_place ? output() : input_.get(), 0, cell.input_count() * cell.type.size);
}

void Buffers::copy(const Cell& cell, int rank, int root) {
  if (!cell.receives(rank, root) || (cell.collective.kind == Kind::Broadcast && rank == root)) {
    return;
  }
  std::memcpy(output(), input(), cell.output_count() * cell.type.size);
}

std::uint64_t Buffers::count_wrong(const Cell& cell, int rank, int root) const {
  const Kind kind = cell.collective.kind;
  if (!cell.receives(rank, root)) return 0;

  const std::size_t first = cell.collective.input_per_rank ? rank * cell.count : 0;
  if (cell.collective.reduces) {
    const Pattern expected(cell.type, first, [&](std::size_t i) { return reduced_value(cell, i); });
    return expected.count_differences(output(), cell.count);
  }
  if (cell.collective.output_per_rank) {
    std::uint64_t wrong = 0;
    for (int sender = 0; sender < cell.ranks; ++sender) {
      const std::byte* part = output() + sender * cell.count * cell.type.size;
      wrong += input_of(cell, sender, first).count_differences(part, cell.count);
    }
    return wrong;
  }
  int sender = root;
  if (kind == Kind::SendRecv) sender = (rank + cell.ranks - 1) % cell.ranks;
  if (kind == Kind::PingPong) sender = rank ^ 1;
  return input_of(cell, sender, first).count_differences(output(), cell.count);
}

}  // namespace bench
