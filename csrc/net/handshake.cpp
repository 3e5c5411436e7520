#include "net/handshake.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/random.h>

#include <array>

#include "base/failure.h"
#include "base/limits.h"

namespace rankwise::net {
namespace {

/// Changes only if the handshake or the framing does. Library versions are compared when ranks
/// join, where the error can name them.
constexpr std::string_view kProtocol = "rankwise/1";

}  // namespace

std::string make_secret() {
  std::string secret(32, '\0');
  if (getentropy(secret.data(), secret.size()) != 0) throw_errno("get random bytes");
  return secret;
}

std::string sign(std::string_view secret, std::string_view message) {
  std::array<unsigned char, 32> digest{};
  if (HMAC(EVP_sha256(), secret.empty() ? "" : secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), digest.data(),
           nullptr) == nullptr) {
    require_memory(memory_headroom(), "compute HMAC-SHA256");
    throw Error("OpenSSL cannot compute HMAC-SHA256");
  }
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

bool same_proof(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

std::string Handshake::proof(std::string_view role) const {
  return sign(token_, encode(role, server_nonce_, client_nonce_));
}

std::string Handshake::challenge() {
  server_nonce_ = make_secret();
  return encode(kProtocol, server_nonce_);
}

std::string Handshake::hello(std::string_view challenge, const ClientInfo& client_info) {
  Reader in(challenge);
  if (const auto protocol = in.get<std::string_view>(); protocol != kProtocol) {
    throw Error(fmt::format("it speaks {}, and this library {}", protocol, kProtocol));
  }
  server_nonce_ = in.get<std::string>();
  client_nonce_ = make_secret();
  return encode(client_nonce_, proof("client"), client_info.process,
                client_info.heartbeat_timeout.count());
}

ClientInfo Handshake::accept_hello(std::string_view hello) {
  Reader in(hello);
  client_nonce_ = in.get<std::string>();
  if (!same_proof(in.get<std::string_view>(), proof("client"))) {
    throw Error(token_.empty() ? "it has no token, and this process has one (RANKWISE_TOKEN)"
                               : "it needs a different token (RANKWISE_TOKEN); it may belong to "
                                 "another job");
  }
  ClientInfo client_info{in.get<Process>(), Seconds{in.get<double>()}};
  if (!(client_info.heartbeat_timeout.count() > 0)) throw Error("the heartbeat timeout is bad");
  return client_info;
}

void Handshake::accept_welcome(std::string_view welcome) const {
  if (!same_proof(welcome, proof("server"))) throw Error("it did not prove that it has the token");
}

}  // namespace rankwise::net
