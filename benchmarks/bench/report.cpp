#include "report.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace bench {
namespace {

constexpr std::string_view kColumns =
    "{}{:>11} {:>11} {:>9} {:>6} {:>7} {:>11} {:>8} {:>8} {:>7}{}\n";

std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const unsigned char letter : text) {
    const bool plain = letter >= ' ' && letter != '"' && letter != '\\';
    quoted += plain ? std::string(1, letter) : fmt::format("\\u{:04x}", +letter);
  }
  return quoted + '"';
}

}  // namespace

Report::Report(const Options& options, std::string library, int ranks)
    : options_(options), library_(std::move(library)), ranks_(ranks) {
  if (!options.json.empty()) {
    file_.open(options.json);
    require_file();
  }
  fmt::print("# {}, {} rank{}, {}pinned\n", library_, ranks, ranks == 1 ? "" : "s",
             options.pin ? "" : "not ");
  fmt::print("# The time is of one call on the slowest rank, in the median of {} batches.\n",
             options.batches);
}

void Report::add(const Cell& cell, const Result& result) {
  const Collective& collective = cell.collective;
  const auto of_limits = [&](const auto& flag, const auto& copy) {
    return result.limits ? fmt::format(" {:>8} {:>11}", flag, copy) : "";
  };
  if (std::exchange(collective_, collective.name) != collective.name) {
    fmt::print("#\n# {}{}\n", collective.name, cell.in_place ? ", in place" : "");
    fmt::print(kColumns, "#", "size", "count", "type", "redop", "root", "time", "algbw", "busbw",
               "#wrong", of_limits("flag", "memcpy"));
    fmt::print(kColumns, "#", "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "",
               of_limits("(us)", "(us)"));
  }

  const double microseconds = result.seconds * 1e6;
  const double algbw = result.seconds > 0 ? cell.bytes() / result.seconds / 1e9 : 0;
  const double busbw = algbw * cell.bus_factor();
  const std::string_view type = collective.kind == Kind::Barrier ? "none" : cell.type.name;
  const std::string_view op = collective.reduces ? cell.op.name : "none";
  const bool rotates = collective.rooted && !cell.root;
  const std::string root = std::to_string(collective.rooted ? cell.root.value_or(-1) : -1);
  const std::string wrong = std::to_string(result.wrong.value_or(0));
  const Limits limits = result.limits.value_or(Limits{});
  const auto fixed = [](double seconds) { return fmt::format("{:.3f}", seconds * 1e6); };

  fmt::print(kColumns, " ", cell.bytes(), cell.count, type, op, rotates ? "rotate" : root,
             fixed(result.seconds), fmt::format("{:.2f}", algbw), fmt::format("{:.2f}", busbw),
             result.wrong ? wrong : "N/A", of_limits(fixed(limits.flag), fixed(limits.copy)));
  std::fflush(stdout);

  json_rows_ += fmt::format(
      R"({}    {{"collective": "{}", "size": {}, "count": {}, "type": "{}", "redop": "{}", )"
      R"("root": {}, "in_place": {}, "iterations": {}, "warmup": {}, "time_us": {:.6g}, )"
      R"("algbw": {:.6g}, "busbw": {:.6g}, "wrong": {}{}}})",
      json_rows_.empty() ? "" : ",\n", collective.name, cell.bytes(), cell.count, type, op,
      rotates ? "\"rotate\"" : root, cell.in_place, cell.iterations, cell.warmup, microseconds,
      algbw, busbw, result.wrong ? wrong : "null",
      result.limits ? fmt::format(R"(, "flag_us": {:.6g}, "memcpy_us": {:.6g})", limits.flag * 1e6,
                                  limits.copy * 1e6)
                    : "");
}

void Report::finish(std::uint64_t wrong) {
  if (options_.check) fmt::print("#\n# Wrong values: {} {}\n", wrong, wrong == 0 ? "OK" : "FAILED");
  std::fflush(stdout);
  if (options_.json.empty()) return;
  const std::string hop =
      options_.hop ? fmt::format("[{}, {}]", options_.hop->first, options_.hop->second) : "null";
  file_ << fmt::format(
      "{{\n  \"library\": {},\n  \"ranks\": {},\n  \"pinned\": {},\n  \"batches\": {},\n"
      "  \"hop\": {},\n  \"rewrite\": {},\n  \"results\": [\n{}\n  ]\n}}\n",
      json_string(library_), ranks_, options_.pin, options_.batches, hop, options_.rewrite,
      json_rows_);
  file_.close();
  require_file();
}

void Report::require_file() const {
  if (file_.good()) return;
  throw std::runtime_error(fmt::format("cannot write {}: {}", options_.json, std::strerror(errno)));
}

}  // namespace bench
