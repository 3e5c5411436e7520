#include "net/secret.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <sys/random.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/environment.h"
#include "base/failure.h"
#include "base/limits.h"
#include "base/text.h"
#include "net/key_file.h"
#include "rankwise/detail/secret.h"
#include "rankwise/error.h"

namespace rankwise::net {
namespace {

using Bits = std::array<unsigned char, 32>;

std::string as_secret(const Bits& bits) { return fmt::format("{:02x}", fmt::join(bits, "")); }

[[noreturn]] void fail_to_compute(std::string_view what) {
  ERR_clear_error();
  require_memory(memory_headroom(), fmt::format("compute {}", what));
  throw Error(fmt::format("OpenSSL cannot compute {}", what));
}

/// The parameters are those that scrypt's author gives for logins. They take 16 MiB and 50 ms.
std::string scrypt(std::string_view token) {
  constexpr std::string_view kSalt = "rankwise token";
  require_memory(std::size_t{17} << 20, "stretch the token");
  Bits bits{};
  if (EVP_PBE_scrypt(token.data(), token.size(),
                     reinterpret_cast<const unsigned char*>(kSalt.data()), kSalt.size(), 1 << 14, 8,
                     1, 0, bits.data(), bits.size()) != 1) {
    fail_to_compute("scrypt, which a token needs unless it is 64 hexadecimal digits");
  }
  return as_secret(bits);
}

}  // namespace

std::string make_secret() {
  Bits bits{};
  if (getentropy(bits.data(), bits.size()) != 0) throw_errno("get random bytes");
  return as_secret(bits);
}

std::string sign(std::string_view secret, std::string_view message) {
  Bits digest{};
  if (HMAC(EVP_sha256(), secret.empty() ? "" : secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), digest.data(),
           nullptr) == nullptr) {
    fail_to_compute("HMAC-SHA256");
  }
  return as_secret(digest);
}

std::string stretch(std::string_view token) {
  // A terminal or a mail program may have wrapped a pasted key.
  std::string digits = fold(token);
  std::erase_if(digits, [](unsigned char c) { return std::isspace(c) != 0; });
  const auto is_digit = [](unsigned char c) { return std::isxdigit(c) != 0; };
  if (digits.size() == 2 * sizeof(Bits) && std::ranges::all_of(digits, is_digit)) return digits;

  thread_local std::string last_token;
  thread_local std::string last_secret;
  if (last_secret.empty() || last_token != trim(token)) {
    last_secret = scrypt(trim(token));
    last_token = trim(token);
  }
  return last_secret;
}

std::string find_secret(const std::optional<std::string>& token) {
  if (token && !trim(*token).empty()) return stretch(*token);
  const auto variable = env::token();
  return stretch(variable ? *variable : KeyFile::open().text);
}

std::string find_users_secret() {
  return env::token_is_launchers() ? stretch(KeyFile::open().text) : find_secret(std::nullopt);
}

std::string advise_on_secret(const std::string& host) {
  const std::string path = KeyFile::usual_path().string();
  const std::string source = host.find(':') == std::string::npos ? host : "[" + host + "]";
  return fmt::format(
      "Set RANKWISE_TOKEN to the same secret on every host, or {}copy the key file: "
      "scp -p {}:{} {}",
      env::token() ? "unset it everywhere and " : "", source, path, path);
}

Key Key::derive(std::string_view secret, std::string_view name) {
  if (name.empty()) return {std::string(secret)};
  return {sign(secret, name), sign("scope", name).substr(0, 16)};
}

}  // namespace rankwise::net

std::string rankwise::detail::derive_token(std::string_view job) {
  return net::sign(net::find_secret(std::nullopt), job);
}
