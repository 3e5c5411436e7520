#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "catalog.h"

namespace bench {

/// A bad command line. Every rank finds the same one, so only rank 0 needs to print it.
class UsageError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

struct Options {
  std::vector<Collective> collectives;
  std::vector<Type> types;
  std::vector<Operator> operators;
  std::size_t min_bytes = 8;
  std::size_t max_bytes = std::size_t{128} << 20;
  std::size_t factor = 2;
  std::optional<int> iterations;  ///< Unset: by size.
  std::optional<int> warmup;      ///< Unset: as many as a batch.
  int batches = 5;
  /// Where one is unset, every call has the next rank as its root.
  std::vector<std::optional<int>> roots{std::nullopt};
  std::optional<std::pair<int, int>> hop;  ///< The range of nanoseconds in which a batch counts.
  bool check = true;
  bool in_place = false;
  bool rewrite = true;
  bool shared = false;
  bool limits = false;
  bool pin = false;
  bool help = false;
  std::string json;
};

Options parse_options(std::span<char* const> arguments);

std::string_view help_text();

}  // namespace bench
