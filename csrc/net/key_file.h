#pragma once

#include <filesystem>
#include <string>

namespace rankwise::net {

/// The file that holds a user's secret, for jobs that were given no token.
struct KeyFile {
  std::filesystem::path path;
  std::string text;

  /// Returns `$XDG_CONFIG_HOME/rankwise/key`, or else `~/.config/rankwise/key`.
  static std::filesystem::path usual_path();

  /// Reads the file, and first creates it if there is none. A user who cannot create it at the
  /// usual path gets one in /tmp or /dev/shm, which serves this host alone. Throws Error if the
  /// file is empty, or open to other users.
  static KeyFile open();
};

}  // namespace rankwise::net
