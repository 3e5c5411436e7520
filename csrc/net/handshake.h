#pragma once

// Both ends prove that they know the token, which never crosses the wire. No token is the empty
// token, so an end with one and an end without refuse each other too.
//
//   server: Challenge(protocol, nonce)
//   client: Hello(nonce, proof, introduction)
//   server: Welcome(proof) or Refusal(reason)

#include <cstddef>
#include <string>
#include <string_view>

#include "base/process.h"
#include "rankwise/runtime.h"

namespace rankwise::net {

/// Until the handshake is over, this is all that a stranger can make us hold, and for how long.
inline constexpr std::size_t kMaxHandshakeBytes = 1024;
inline constexpr Seconds kHandshakeTimeout{10};

/// 32 random bytes.
std::string make_secret();

/// HMAC-SHA256, as hexadecimal text.
std::string sign(std::string_view secret, std::string_view message);

/// Compares in constant time.
bool same_proof(std::string_view a, std::string_view b);

/// What a client says about itself.
struct ClientInfo {
  Process process;
  Seconds heartbeat_timeout{};
};

/// Its methods throw Error, with a reason fit for the user, when the other end fails a step.
class Handshake {
 public:
  explicit Handshake(std::string token) : token_(std::move(token)) {}

  // The server's side.
  std::string challenge();
  ClientInfo accept_hello(std::string_view hello);
  std::string welcome() const { return proof("server"); }

  // The client's side.
  std::string hello(std::string_view challenge, const ClientInfo& client_info);
  void accept_welcome(std::string_view welcome) const;

 private:
  std::string proof(std::string_view role) const;

  std::string token_;
  std::string server_nonce_;
  std::string client_nonce_;
};

}  // namespace rankwise::net
