#include "bootstrap/hostlist.h"

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <utility>

#include "base/text.h"

namespace rankwise::bootstrap {
namespace {

struct Range {
  std::uint32_t first;
  std::uint32_t last;
  std::size_t width;  ///< The digits of the first number, including leading zeros.
};

/// Some text, and the bracket after it if there is one.
struct Piece {
  std::string_view text;
  std::vector<Range> ranges;
};

using Pattern = std::vector<Piece>;

/// Removes and returns what comes before the first of `stops`.
std::string_view take_until(std::string_view& rest, std::string_view stops) {
  const std::string_view taken = rest.substr(0, rest.find_first_of(stops));
  rest.remove_prefix(taken.size());
  return taken;
}

bool skip(std::string_view& rest, char wanted) {
  if (!rest.starts_with(wanted)) return false;
  rest.remove_prefix(1);
  return true;
}

Range read_range(std::string_view text) {
  std::string_view rest = text;
  const std::string_view low = trim(take_until(rest, "-"));
  const auto first = parse_number<std::uint32_t>(low);
  const auto last = skip(rest, '-') ? parse_number<std::uint32_t>(trim(rest)) : first;
  if (!first || !last || *last < *first) {
    throw std::invalid_argument(fmt::format("\"{}\" is not a number or a rising range", text));
  }
  return {*first, *last, low.size()};
}

Pattern read_pattern(std::string_view& rest) {
  Pattern pattern;
  while (true) {
    Piece& piece = pattern.emplace_back(Piece{take_until(rest, "[], \t\r\n"), {}});
    if (rest.starts_with(']')) throw std::invalid_argument("a ] has no [");
    if (!skip(rest, '[')) return pattern;
    do {
      piece.ranges.push_back(read_range(take_until(rest, ",]")));
    } while (skip(rest, ','));
    if (!skip(rest, ']')) throw std::invalid_argument("a [ has no ]");
  }
}

/// It counts in floating point, which cannot overflow.
double count(const Pattern& pattern) {
  double names = 1;
  for (const Piece& piece : pattern) {
    double choices = piece.ranges.empty() ? 1 : 0;
    for (const Range& range : piece.ranges) choices += 1.0 + range.last - range.first;
    names *= choices;
  }
  return names;
}

std::vector<std::string> expand(const Pattern& pattern) {
  std::vector<std::string> names(1);
  for (const Piece& piece : pattern) {
    for (const std::string& start : std::exchange(names, {})) {
      if (piece.ranges.empty()) names.push_back(fmt::format("{}{}", start, piece.text));
      for (const Range& range : piece.ranges) {
        for (std::uint64_t number = range.first; number <= range.last; ++number) {
          names.push_back(fmt::format("{}{}{:0{}}", start, piece.text, number, range.width));
        }
      }
    }
  }
  return names;
}

}  // namespace

std::vector<std::string> expand_hostlist(std::string_view list) {
  std::vector<Pattern> patterns;
  double total = 0;
  while (!list.empty()) {
    Pattern pattern = read_pattern(list);
    if (!list.empty()) list.remove_prefix(1);
    if (pattern.size() == 1 && pattern.front().text.empty()) continue;
    total += count(patterns.emplace_back(std::move(pattern)));
  }
  if (total == 0) throw std::invalid_argument("it names no node");
  if (total > kMaxNodes) {
    throw std::invalid_argument(fmt::format("it names over {} nodes", kMaxNodes));
  }
  std::vector<std::string> names;
  for (const Pattern& pattern : patterns) {
    for (std::string& name : expand(pattern)) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace rankwise::bootstrap
