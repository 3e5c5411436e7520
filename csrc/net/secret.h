#pragma once

// The secrets that connections prove. A secret is always 64 hexadecimal digits.

#include <optional>
#include <string>
#include <string_view>

namespace rankwise::net {

/// Returns 256 random bits, as a secret.
std::string make_secret();

/// Returns the HMAC-SHA256, as a secret.
std::string sign(std::string_view secret, std::string_view message);

/// Returns the secret that a token stands for. Spaces around the token do not count. One that is
/// not 64 hexadecimal digits may be a word that can be guessed, so it is stretched with scrypt.
std::string stretch(std::string_view token);

/// Returns the secret of `token`, or else of RANKWISE_TOKEN, or else of the user's key file.
std::string find_secret(const std::optional<std::string>& token);
/// The same without a token, but it passes over one that a launcher has made for its job alone.
std::string find_users_secret();

/// Says how to get the secret of a server on that host.
std::string advise_on_secret(const std::string& host);

/// What both ends of a connection must have.
struct Key {
  std::string secret;
  /// A public name of the job, if its port may also be another job's. It lets a client tell that
  /// case from a wrong secret.
  std::string scope{};

  /// Returns a key of its own for the job with that name, or the secret itself if it has none.
  static Key derive(std::string_view secret, std::string_view name);
};

}  // namespace rankwise::net
