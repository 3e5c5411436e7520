#include "net/tls.h"

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <new>

#include "base/limits.h"
#include "base/process.h"

namespace rankwise::net {
namespace {

/// A client's PSK identity is this, its key's scope, a space and its name. The number changes only
/// if the framing does. Library versions are compared when ranks join, where the error names them.
constexpr std::string_view kProtocol = "rankwise/2 ";

/// Our threads may use OpenSSL until the process ends, so it must not free its state at exit. Only
/// its first user can say so, which is why this runs as the library is loaded.
[[maybe_unused]] const int kNoCleanup = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);

/// Returns the text of OpenSSL's last error, and leaves none for its other users on this thread.
std::string take_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "it was closed";
}

[[noreturn]] void fail_to_start() {
  const std::string reason = take_error();
  require_memory(memory_headroom(), "start TLS");
  throw Error("OpenSSL cannot start TLS 1.3: " + reason);
}

}  // namespace

struct TlsSession::Callbacks {
  static TlsSession& of(BIO* bio) { return *static_cast<TlsSession*>(BIO_get_data(bio)); }

  static int read(BIO* bio, char* to, int room) {
    std::string_view& input = of(bio).input_;
    BIO_clear_retry_flags(bio);
    if (input.empty()) {
      BIO_set_retry_read(bio);
      return -1;
    }
    const std::size_t size = input.copy(to, room);
    input.remove_prefix(size);
    return static_cast<int>(size);
  }

  static int write(BIO* bio, const char* bytes, int size) {
    try {
      // An alert about bad input is dropped, since the connection ends anyway.
      if (std::string* output = of(bio).output_) output->append(bytes, size);
      return size;
    } catch (const std::bad_alloc&) {
      return -1;
    }
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  static unsigned copy_key(const TlsSession& self, unsigned char* key) {
    const std::string& digits = self.key_.secret;
    for (std::size_t i = 0; 2 * i < digits.size(); ++i)
      std::from_chars(&digits[2 * i], &digits[2 * i + 2], key[i], 16);
    return digits.size() / 2;
  }

  static unsigned offer_key(SSL* ssl, const char* /*hint*/, char* identity, unsigned room,
                            unsigned char* key, unsigned /*key_room*/) {
    const TlsSession& self = of(SSL_get_rbio(ssl));
    *fmt::format_to_n(identity, room - 1, "{}{} {}", kProtocol, self.key_.scope, self.claimed_name_)
         .out = '\0';
    return copy_key(self, key);
  }

  /// A client without a scope has the derived secret itself, as `rankwise status` does.
  static unsigned find_key(SSL* ssl, const char* identity, unsigned char* key,
                           unsigned /*key_room*/) {
    TlsSession& self = of(SSL_get_rbio(ssl));
    std::string_view text = identity != nullptr ? identity : "";
    if (!text.starts_with(kProtocol)) return 0;
    text.remove_prefix(kProtocol.size());
    const std::size_t space = text.find(' ');
    if (space == text.npos || (space > 0 && text.substr(0, space) != self.key_.scope)) return 0;
    self.claimed_name_ = text.substr(space + 1, self.claimed_name_.capacity());
    std::ranges::replace_if(
        self.claimed_name_, [](char c) { return c < ' ' || c > '~'; }, '?');
    return copy_key(self, key);
  }

  static const BIO_METHOD* method() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "rankwise");
      if (made == nullptr) fail_to_start();
      BIO_meth_set_read(made, read);
      BIO_meth_set_write(made, write);
      BIO_meth_set_ctrl(made, control);
      return made;
    }();
    return method;
  }

  static SSL_CTX* context() {
    static SSL_CTX* const context = [] {
      // OpenSSL can crash if memory runs out while it loads its algorithms.
      require_memory(memory_headroom(), "start TLS");
      SSL_CTX* made = SSL_CTX_new(TLS_method());
      if (made == nullptr || SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) != 1 ||
          SSL_CTX_set_max_proto_version(made, TLS1_3_VERSION) != 1 ||
          SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") != 1) {
        fail_to_start();
      }
      // A system's own choice may be ten times as slow. One in FIPS mode has only the second.
      if (SSL_CTX_set1_groups_list(made, "X25519:P-256") != 1)
        SSL_CTX_set1_groups_list(made, "P-256");
      ERR_clear_error();
      SSL_CTX_clear_options(made, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
      SSL_CTX_set_num_tickets(made, 0);
      SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
      SSL_CTX_set_psk_client_callback(made, offer_key);
      SSL_CTX_set_psk_server_callback(made, find_key);
      return made;
    }();
    return context;
  }
};

TlsSession::TlsSession(Role role, const Key& key, std::uint64_t records_per_key)
    : role_(role),
      key_{sign(key.secret, "TLS"), key.scope},
      records_per_key_(records_per_key),
      claimed_name_(role == Client ? Process::self().describe() : ""),
      ssl_(SSL_new(Callbacks::context()), SSL_free) {
  claimed_name_.reserve(80);  // A callback must not throw.
  BIO* bio = ssl_ ? BIO_new(Callbacks::method()) : nullptr;
  if (bio == nullptr) fail_to_start();
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  // No certificate is trusted, so a server cannot offer one in place of the key.
  SSL_set_verify(ssl_.get(), role == Client ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, nullptr);
  role == Client ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
}

TlsSession::~TlsSession() = default;

void TlsSession::save_memory() { SSL_set_mode(ssl_.get(), SSL_MODE_RELEASE_BUFFERS); }

bool TlsSession::handshake(std::string_view& input, std::string& output) {
  if (established_) return true;
  input_ = input.substr(0, kMaxHandshakeBytes - handshake_bytes_);
  output_ = &output;
  const std::size_t offered = input_.size();
  ERR_clear_error();
  const int outcome = SSL_do_handshake(ssl_.get());
  output_ = nullptr;
  input.remove_prefix(offered - input_.size());
  handshake_bytes_ += offered - input_.size();
  // OpenSSL counts a handshake with a pre-shared key as a resumed session.
  established_ = outcome == 1 && SSL_session_reused(ssl_.get()) == 1;
  const bool waits = SSL_get_error(ssl_.get(), outcome) == SSL_ERROR_WANT_READ && input.empty();
  if (!established_ && !waits) fail_handshake();
  return established_;
}

void TlsSession::fail_handshake() const {
  const int reason = ERR_GET_REASON(ERR_peek_last_error());
  const std::string text = take_error();
  // Versions of OpenSSL differ in the alert that they send for a wrong key.
  if (reason == SSL_R_BINDER_DOES_NOT_VERIFY ||
      (role_ == Client && (reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
                           reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER))) {
    throw WrongSecret("it has a different token or key");
  }
  if (reason == SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE)
    throw Error("it belongs to another job, or to another version of rankwise");
  require_memory(memory_headroom(), "set up TLS");
  throw Error(fmt::format("it does not speak the rankwise protocol of this version ({})", text));
}

void TlsSession::write_records(std::string_view plain) {
  if (records_ >= records_per_key_) {
    SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
    records_ = 0;
  }
  records_ += (plain.size() + kRecordBytes - 1) / kRecordBytes;
  std::size_t written = 0;
  if (SSL_write_ex(ssl_.get(), plain.data(), plain.size(), &written) == 1) return;
  output_ = nullptr;
  ERR_clear_error();
  throw std::bad_alloc();  // Nothing else can go wrong, since the output is memory.
}

void TlsSession::encrypt(std::span<const std::string_view> pieces, std::string& output) {
  output_ = &output;
  // A record costs as much as a kilobyte does, so short pieces share one.
  std::array<char, kRecordBytes> shared;
  std::size_t filled = 0;
  for (std::string_view piece : pieces) {
    if (filled > 0 || piece.size() < shared.size()) {
      const std::size_t size = piece.copy(shared.data() + filled, shared.size() - filled);
      piece.remove_prefix(size);
      filled += size;
      if (filled < shared.size()) continue;
      write_records({shared.data(), std::exchange(filled, 0)});
    }
    if (!piece.empty()) write_records(piece);
  }
  if (filled > 0) write_records({shared.data(), filled});
  output_ = nullptr;
}

std::size_t TlsSession::decrypt(std::string_view& input, std::span<char> room) {
  input_ = input;
  std::size_t filled = 0;
  while (filled < room.size() && (!input_.empty() || SSL_pending(ssl_.get()) > 0)) {
    std::size_t size = 0;
    if (SSL_read_ex(ssl_.get(), &room[filled], room.size() - filled, &size) == 1) {
      filled += size;
    } else if (!SSL_want_read(ssl_.get()) || !input_.empty()) {
      const bool lacks_memory = ERR_GET_REASON(ERR_peek_last_error()) == ERR_R_MALLOC_FAILURE;
      const std::string reason = take_error();
      if (lacks_memory) throw std::bad_alloc();
      throw Error(fmt::format("its data was changed on the way ({})", reason));
    }
  }
  input = input_;
  return filled;
}

}  // namespace rankwise::net
