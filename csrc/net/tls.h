#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "net/secret.h"
#include "rankwise/error.h"
#include "rankwise/runtime.h"

struct ssl_st;

namespace rankwise::net {

/// Until a handshake is over, this is all that a stranger can send us, and for how long.
inline constexpr std::size_t kMaxHandshakeBytes = std::size_t{16} << 10;
inline constexpr Seconds kHandshakeTimeout{10};

/// The other end is a process of rankwise that has another secret.
class WrongSecret : public RendezvousError {
 public:
  using RendezvousError::RendezvousError;
};

/// One end of a TLS 1.3 connection, with a pre-shared key and an ephemeral key exchange. It has no
/// socket: its owner moves the bytes. Its methods advance `input` past what they have used, append
/// to `output`, and throw Error with a reason that is fit for the user.
class TlsSession {
 public:
  enum Role : std::uint8_t { Client, Server };

  /// The most plaintext that one record holds.
  static constexpr std::size_t kRecordBytes = std::size_t{16} << 10;
  /// RFC 8446, section 5.5, allows about three times as many under one AES-GCM key.
  static constexpr std::uint64_t kRecordsPerKey = std::uint64_t{1} << 23;

  TlsSession(Role role, const Key& key, std::uint64_t records_per_key = kRecordsPerKey);
  ~TlsSession();
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;

  /// Frees the record buffers between uses, which suits a server with thousands of idle clients.
  void save_memory();

  /// Advances the handshake, and returns whether it is over. If it throws, `output` may hold an
  /// alert that tells the other end why. A client begins it with no input.
  bool handshake(std::string_view& input, std::string& output);
  bool is_established() const { return established_; }

  /// What a client has said about itself, such as "node-b, pid 4121". Nothing vouches for it.
  const std::string& claimed_name() const { return claimed_name_; }

  /// Encrypts the pieces as one run of bytes.
  void encrypt(std::span<const std::string_view> pieces, std::string& output);

  /// Returns how much of `room` it has filled. It begins no record once the room is full, so what
  /// follows in `input` need not be TLS.
  std::size_t decrypt(std::string_view& input, std::span<char> room);

 private:
  struct Callbacks;

  void write_records(std::string_view plain);
  [[noreturn]] void fail_handshake() const;

  Role role_;
  Key key_;
  std::uint64_t records_per_key_;
  std::uint64_t records_ = 0;
  std::size_t handshake_bytes_ = 0;
  bool established_ = false;
  std::string claimed_name_;
  // OpenSSL reads and writes these during a call.
  std::string_view input_;
  std::string* output_ = nullptr;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

}  // namespace rankwise::net
