#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include "options.h"
#include "plan.h"

namespace bench {

/// What the hardware takes without a library, in seconds.
struct Limits {
  double flag;  ///< Ranks 0 and 1 exchange a flag.
  double copy;  ///< All ranks at once copy as many bytes as the call gives them.
};

struct Result {
  double seconds;                      ///< Of one call.
  std::optional<std::uint64_t> wrong;  ///< Elements, over all ranks. Unset if not checked.
  std::optional<Limits> limits{};
};

/// Prints the table as results come in, and writes the JSON file at the end.
class Report {
 public:
  /// Opens the file, so that a bad path shows before the measuring and not after it.
  Report(const Options& options, std::string library, int ranks);

  void add(const Cell& cell, const Result& result);
  void finish(std::uint64_t wrong);

 private:
  void require_file() const;

  const Options& options_;
  std::string library_;
  int ranks_;
  std::ofstream file_;
  std::string_view collective_;  ///< Of the last line.
  std::string json_rows_;
};

}  // namespace bench
