// The benchmark on GPU buffers: each cell on rankwise, then on NCCL as most programs call it, then
// on NCCL in the non-blocking mode that its manual asks of programs that may abort.

#include <fmt/format.h>
#include <fmt/os.h>
#include <fmt/ranges.h>

#include "on_gpu.h"
#include "sweep.h"

namespace bench {
namespace {

constexpr std::string_view kColumns =
    "{}{:>14} {:>11} {:>9} {:>6} {:>11} {:>11} {:>13} {:>9} {:>8} {:>9} {:>10} {:>8} {:>7}\n";

/// Microseconds of one call.
struct Time {
  double total;
  double host;  ///< Until the call has returned.
};

struct Row {
  Cell cell;
  Time rankwise, blocking, non_blocking;
  std::optional<std::uint64_t> wrong;

  std::string_view op() const { return cell.collective.reduces ? cell.op.name : "none"; }
  double busbw() const { return cell.bytes() * cell.bus_factor() / rankwise.total / 1e3; }

  void print() const {
    const auto fixed = [](double value) { return fmt::format("{:.2f}", value); };
    fmt::print(kColumns, " ", cell.collective.name, cell.bytes(), cell.type.name, op(),
               fixed(rankwise.total), fixed(blocking.total), fixed(non_blocking.total),
               fixed(rankwise.total - blocking.total),
               fmt::format("{:.3f}", blocking.total / rankwise.total), fixed(rankwise.host),
               fixed(blocking.host), fixed(busbw()), wrong ? std::to_string(*wrong) : "N/A");
    std::fflush(stdout);
  }

  std::string json() const {
    return fmt::format(
        R"(  {{"collective": "{}", "size": {}, "type": "{}", "redop": "{}", "time_us": {:.6g}, )"
        R"("nccl_us": {:.6g}, "nccl_non_blocking_us": {:.6g}, "host_us": {:.6g}, )"
        R"("nccl_host_us": {:.6g}, "nccl_non_blocking_host_us": {:.6g}, "busbw": {:.6g}, )"
        R"("wrong": {}}})",
        cell.collective.name, cell.bytes(), cell.type.name, op(), rankwise.total, blocking.total,
        non_blocking.total, rankwise.host, blocking.host, non_blocking.host, busbw(),
        wrong ? std::to_string(*wrong) : "null");
  }
};

std::vector<Cell> plan_for_nccl(const Options& options, int ranks) {
  std::vector<Cell> cells = plan(options, ranks);
  std::erase_if(cells, [](const Cell& cell) {
    const rankwise::backends::Arithmetic arithmetic{
        rankwise::DType::named(cell.type.name, cell.type.size),
        rankwise::parse_reduce_op(cell.op.name)};
    return cell.collective.kind == Kind::Barrier ||
           (cell.collective.reduces && !rankwise::backends::nccl::translate(arithmetic));
  });
  if (cells.empty()) throw UsageError("NCCL has none of these calls");
  return cells;
}

int compare(const Options& options) {
  if (options.limits) throw UsageError("--limits is for host memory");
  const rankwise::Group group({.backend = "nccl"});
  const std::vector<Cell> cells = plan_for_nccl(options, group.size());
  const std::size_t bytes = std::ranges::max(cells, {}, &Cell::bytes).bytes();
  Buffers buffers(bytes);
  const GpuBuffers on_device(group, bytes);
  RankwiseOnGpu ours(group, on_device);
  PlainNccl blocking(group, on_device, true);
  PlainNccl non_blocking(group, on_device, false);
  if (options.pin) pin_to_core(group.local_rank());

  const bool reports = group.rank() == 0;
  std::optional<fmt::ostream> file;
  if (reports && !options.json.empty()) file.emplace(fmt::output_file(options.json));
  if (reports) {
    fmt::print("# {} and {}, {} ranks\n", ours.description(), blocking.description(), group.size());
    fmt::print(
        "# Times are in microseconds, of one call on the slowest rank, in the median of {} "
        "batches.\n",
        options.batches);
    fmt::print(kColumns, "#", "call", "size", "type", "redop", "rankwise", "NCCL", "non-blocking",
               "added", "ratio", "host", "NCCL host", "busbw", "#wrong");
  }

  std::uint64_t wrong = 0;
  std::vector<std::string> rows;
  for (const Cell& cell : cells) {
    const std::uint64_t wrong_before = wrong;
    const auto time = [&](auto& library) {
      Placement placement(library, options);
      const Result result = measure(library, options, cell, buffers, placement);
      wrong += result.wrong.value_or(0);
      return Time{result.seconds * 1e6, library.take_host_time() * 1e6 / cell.iterations};
    };
    Row row{cell, time(ours), time(blocking), time(non_blocking), {}};
    if (options.check) row.wrong = wrong - wrong_before;
    if (reports) row.print();
    rows.push_back(row.json());
  }
  if (file) file->print("[\n{}\n]\n", fmt::join(rows, ",\n"));
  file.reset();
  group.barrier();
  blocking.close();
  non_blocking.close();
  group.close();
  return wrong == 0 ? 0 : 1;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::main_on_rankwise(argc, argv, bench::compare); }
