#include "plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>

namespace bench {
namespace {

/// Enough calls for a batch to last a millisecond or more, and for every rank to be the root
/// equally often.
int default_iterations(std::size_t bytes, int ranks) {
  constexpr std::size_t kBytesPerBatch = std::size_t{64} << 20;
  const int calls = std::clamp<std::size_t>(kBytesPerBatch / (bytes + 1), 2, 10'000);
  return (calls + ranks - 1) / ranks * ranks;
}

/// The distinct element counts of a part, for the sizes that hold an element in each.
std::vector<std::size_t> counts(const Options& options, std::size_t bytes_per_count) {
  std::vector<std::size_t> found;
  for (std::size_t bytes = options.min_bytes;;) {
    const std::size_t count = bytes / bytes_per_count;
    if (bytes == 0 || count > (found.empty() ? 0 : found.back())) found.push_back(count);
    if (bytes > options.max_bytes / options.factor || options.max_bytes == 0) return found;
    bytes = std::max<std::size_t>(bytes * options.factor, 1);
  }
}

}  // namespace

std::size_t Cell::bytes() const { return std::max(input_count(), output_count()) * type.size; }

bool Cell::sends(int rank, int its_root) const {
  const Kind kind = collective.kind;
  if (kind == Kind::PingPong) return rank % 2 == its_root % 2;
  return (kind != Kind::Broadcast && kind != Kind::Scatter) || rank == its_root;
}

bool Cell::receives(int rank, int its_root) const {
  const Kind kind = collective.kind;
  if (kind == Kind::PingPong) return rank % 2 != its_root % 2 && (rank ^ 1) < ranks;
  return (kind != Kind::Reduce && kind != Kind::Gather) || rank == its_root;
}

double Cell::bus_factor() const {
  const double others = (ranks - 1.0) / ranks;
  if (collective.kind == Kind::AllReduce) return 2 * others;
  return collective.input_per_rank || collective.output_per_rank ? others : 1;
}

std::vector<Cell> plan(const Options& options, int ranks) {
  if (const std::optional<int> root = std::ranges::max(options.roots); root >= ranks) {
    throw UsageError(
        fmt::format("the root (-r {}) must be below the number of ranks, {}", *root, ranks));
  }
  if (options.hop && ranks < 2) throw UsageError("--hop needs 2 ranks or more");
  if (options.limits && ranks < 2) throw UsageError("--limits needs 2 ranks or more");
  std::vector<Cell> cells;
  std::string obstacle;
  const auto add = [&](const Collective& collective, const Type& type, const Operator& op,
                       std::optional<int> root, std::size_t count) {
    const bool in_place = options.in_place && collective.kind == Kind::AllReduce;
    Cell cell{collective, type, op, ranks, count, root, in_place};
    cell.iterations = options.iterations.value_or(default_iterations(cell.bytes(), ranks));
    cell.warmup = options.warmup.value_or(cell.iterations);
    cells.push_back(cell);
  };
  const auto add_sizes = [&](const Collective& collective, const Type& type, const Operator& op) {
    const int parts = collective.input_per_rank || collective.output_per_rank ? ranks : 1;
    const std::vector<std::size_t> found = counts(options, parts * type.size);
    if (found.empty()) {
      obstacle = fmt::format("{} of {} needs a size of {} bytes or more", collective.name,
                             type.name, parts * type.size);
    }
    const std::size_t roots = collective.rooted ? options.roots.size() : 1;
    for (const std::optional<int> root : std::span(options.roots).first(roots)) {
      for (const std::size_t count : found) add(collective, type, op, root, count);
    }
  };

  for (const Collective& collective : options.collectives) {
    if (collective.kind == Kind::Barrier) {
      add(collective, options.types.front(), kOperators.front(), 0, 0);
      continue;
    }
    if (collective.point_to_point && ranks < 2) {
      obstacle = fmt::format("{} needs 2 ranks or more", collective.name);
      continue;
    }
    for (const Type& type : options.types) {
      if (!collective.reduces) {
        add_sizes(collective, type, kOperators.front());
        continue;
      }
      for (const Operator& op : options.operators) {
        if (type.floating ? op.on_floats : op.on_integers) {
          add_sizes(collective, type, op);
        } else {
          obstacle = fmt::format("{} does not apply to {}", op.name, type.name);
        }
      }
    }
  }
  if (cells.empty()) throw UsageError("nothing to measure: " + obstacle);
  return cells;
}

}  // namespace bench
