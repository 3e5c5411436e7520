#include "options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <climits>
#include <functional>

namespace bench {
namespace {

constexpr std::string_view kHelp = R"(usage: rankwise-bench [FLAGS]

  -C, --collectives LIST  all_reduce (default), broadcast, all_gather, barrier, reduce,
                          reduce_scatter, all_to_all, gather, scatter, send_recv, ping_pong
  -b, --minbytes SIZE     the first size, with an optional K, M or G (default: 8)
  -e, --maxbytes SIZE     the last size (default: 128M)
  -f, --stepfactor N      from one size to the next (default: 2)
  -n, --iters N           calls in a batch (default: by size)
  -w, --warmup_iters N    untimed calls before the first batch (default: as many as a batch)
      --batches N         timed batches, of which the median is shown (default: 5)
  -d, --datatype LIST     int8 to int64, uint8 to uint64, float16, bfloat16, float32 (default),
                          float64
  -o, --op LIST           sum (default), avg, prod, min, max, band, bor, bxor
  -r, --root LIST         fixed roots, or "rotate" (default) for the next rank in every call
  -c, --check 0|1         verify the results (default: 1)
      --in-place          all_reduce overwrites its input
      --[no-]rewrite      write the input again before each call, within the time (default: yes)
      --shared            take the buffers from Group::empty
      --limits            also time a bare flag exchange, and a memcpy in the call's place
      --pin               run rank i on the i-th usable core
      --hop MIN-MAX       count only batches during which the cores of ranks 0 and 1 were that
                          many nanoseconds apart; it needs --pin
      --json FILE         also write the results to FILE
  -h, --help              show this text

A LIST is names with commas between them, or "all". The exit code is 1 after a wrong result or an
error, and 2 for bad flags.
)";

// The parsers throw what they expected, and their caller adds the flag and its value.

int parse_int(std::string_view text, int least) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end() || value < least) {
    throw UsageError(fmt::format("a whole number from {} to {}", least, INT_MAX));
  }
  return value;
}

std::size_t parse_size(std::string_view text) {
  constexpr std::string_view kUnits = "KMG";
  constexpr std::size_t kLargest = std::size_t{1} << 40;
  std::size_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  std::string suffix(end, text.end());
  for (char& letter : suffix) letter = std::toupper(static_cast<unsigned char>(letter));
  std::size_t shift = 0;
  if (const auto unit = kUnits.find(suffix[0]); unit != kUnits.npos) {
    shift = 10 * (unit + 1);
    suffix.erase(0, suffix.substr(1) == "IB" ? 2 : 1);
  }
  if (error != std::errc{} || !(suffix.empty() || suffix == "B") || value > kLargest >> shift) {
    throw UsageError("a size such as 512, 64K or 1G, up to 1024G");
  }
  return value << shift;
}

std::pair<int, int> parse_range(std::string_view text) {
  const std::size_t dash = text.find('-');
  if (dash == text.npos) throw UsageError("a range such as 0-180");
  const int least = parse_int(text.substr(0, dash), 0);
  return {least, parse_int(text.substr(dash + 1), least)};
}

std::vector<std::string_view> split(std::string_view text) {
  std::vector<std::string_view> items;
  for (std::size_t start = 0; start <= text.size(); start += items.back().size() + 1) {
    items.push_back(text.substr(start, text.find(',', start) - start));
  }
  return items;
}

std::vector<std::optional<int>> parse_roots(std::string_view text) {
  std::vector<std::optional<int>> roots;
  for (const std::string_view root : split(text)) {
    roots.push_back(root == "rotate" ? std::nullopt : std::optional(parse_int(root, 0)));
  }
  return roots;
}

template <class Entry, std::size_t N>
std::vector<Entry> parse_list(std::string_view text, const std::array<Entry, N>& table) {
  if (text == "all") return {table.begin(), table.end()};
  std::vector<Entry> chosen;
  for (const std::string_view name : split(text)) {
    const auto found = std::ranges::find_if(table, [&](const Entry& entry) {
      if constexpr (requires { entry.alias; }) {
        if (!name.empty() && entry.alias == name) return true;
      }
      return entry.name == name;
    });
    if (found == table.end()) {
      std::string names;
      for (const Entry& entry : table) names += fmt::format("{}, ", entry.name);
      throw UsageError(names + "or all");
    }
    chosen.push_back(*found);
  }
  return chosen;
}

struct Flag {
  std::string_view letter;
  std::string_view word;
  std::function<void(std::string_view)> take_value{};
  bool* switched = nullptr;
  bool to = true;
};

std::vector<Flag> flags_of(Options& o) {
  return {
      {"-C", "--collectives", [&](auto text) { o.collectives = parse_list(text, kCollectives); }},
      {"-b", "--minbytes", [&](auto text) { o.min_bytes = parse_size(text); }},
      {"-e", "--maxbytes", [&](auto text) { o.max_bytes = parse_size(text); }},
      {"-f", "--stepfactor", [&](auto text) { o.factor = parse_int(text, 2); }},
      {"-n", "--iters", [&](auto text) { o.iterations = parse_int(text, 1); }},
      {"-w", "--warmup_iters", [&](auto text) { o.warmup = parse_int(text, 0); }},
      {"", "--batches", [&](auto text) { o.batches = parse_int(text, 1); }},
      {"-d", "--datatype", [&](auto text) { o.types = parse_list(text, kTypes); }},
      {"-o", "--op", [&](auto text) { o.operators = parse_list(text, kOperators); }},
      {"-r", "--root", [&](auto text) { o.roots = parse_roots(text); }},
      {"-c", "--check", [&](auto text) { o.check = parse_int(text, 0) != 0; }},
      {"", "--hop", [&](auto text) { o.hop = parse_range(text); }},
      {"", "--json",
       [&](auto text) {
         if (text.empty()) throw UsageError("a file name");
         o.json = text;
       }},
      {.letter = "", .word = "--in-place", .switched = &o.in_place},
      {.letter = "", .word = "--rewrite", .switched = &o.rewrite},
      {.letter = "", .word = "--no-rewrite", .switched = &o.rewrite, .to = false},
      {.letter = "", .word = "--shared", .switched = &o.shared},
      {.letter = "", .word = "--limits", .switched = &o.limits},
      {.letter = "", .word = "--pin", .switched = &o.pin},
      {.letter = "-h", .word = "--help", .switched = &o.help},
  };
}

}  // namespace

Options parse_options(std::span<char* const> arguments) {
  Options options;
  options.collectives = parse_list("all_reduce", kCollectives);
  options.types = parse_list("float32", kTypes);
  options.operators = parse_list("sum", kOperators);
  const std::vector<Flag> flags = flags_of(options);

  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string_view argument = *next++;
    // The value may be attached, as in -b8 and --minbytes=8.
    const bool is_word = argument.starts_with("--");
    const std::string_view name = argument.substr(0, is_word ? argument.find('=') : 2);
    const bool attached = name.size() < argument.size();

    const auto flag = std::ranges::find(flags, name, is_word ? &Flag::word : &Flag::letter);
    if (name.empty() || flag == flags.end() || (flag->switched != nullptr && attached)) {
      throw UsageError(fmt::format("unknown flag \"{}\"; --help lists the flags", argument));
    }
    if (flag->switched != nullptr) {
      *flag->switched = flag->to;
      continue;
    }
    if (!attached && next == arguments.end()) {
      throw UsageError(fmt::format("{} needs a value", name));
    }
    const std::string_view value = attached ? argument.substr(name.size() + is_word) : *next++;
    try {
      flag->take_value(value);
    } catch (const UsageError& expected) {
      throw UsageError(fmt::format("{} \"{}\": expected {}", name, value, expected.what()));
    }
  }

  if (options.min_bytes > options.max_bytes) {
    throw UsageError(fmt::format("the first size (-b, {} bytes) is above the last (-e, {} bytes)",
                                 options.min_bytes, options.max_bytes));
  }
  if (options.hop && !options.pin) throw UsageError("--hop needs --pin");
  return options;
}

std::string_view help_text() { return kHelp; }

}  // namespace bench
