#pragma once

#include <string_view>

namespace rankwise::log {

enum Level { Off, Warning, Info };

/// Reads RANKWISE_LOG, and throws std::invalid_argument if it names no level. Call it on the
/// user's thread: library threads only use what was read last.
void configure();

/// Writes one line to standard error if the level is enabled.
void write(Level level, std::string_view message);

}  // namespace rankwise::log
