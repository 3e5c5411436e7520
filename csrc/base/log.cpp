#include "base/log.h"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <stdexcept>

#include "base/environment.h"
#include "base/text.h"

namespace rankwise::log {
namespace {

std::atomic<Level> enabled{Warning};

}  // namespace

void configure() {
  const std::string given = env::log_level().value_or("warning");
  const std::string name = fold(given);
  if (name == "off" || name == "error") {
    enabled = Off;
  } else if (name == "warning" || name == "warn") {
    enabled = Warning;
  } else if (name == "info" || name == "debug") {
    enabled = Info;
  } else {
    throw std::invalid_argument(
        fmt::format("RANKWISE_LOG=\"{}\" is not one of off, warning, info", given));
  }
}

void write(Level level, std::string_view message) {
  if (level > enabled) return;
  const std::string line =
      fmt::format("rankwise {}: {}\n", level == Warning ? "warning" : "info", message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace rankwise::log
