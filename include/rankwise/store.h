#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/export.h"
#include "rankwise/runtime.h"

namespace rankwise {

namespace store {
struct KeyRequest;
}

/// What a group needs of a store in order to form: rank 0 leaves its address under one key, and the
/// other ranks read it. Implement it to form groups through a store of your own.
class RANKWISE_API RendezvousStore {
 public:
  virtual ~RendezvousStore() = default;

  /// Waits for the key, or throws TimeoutError. An empty value counts as not set yet.
  virtual std::string get(const std::string& key, std::optional<Seconds> timeout) = 0;
  /// Sets `desired` if the value is `expected`; a missing key counts as empty. Returns the value
  /// that the key has afterwards.
  virtual std::string compare_set(const std::string& key, const std::string& expected,
                                  const std::string& desired) = 0;
  /// Removes the key or makes it empty, and returns whether it was set.
  virtual bool delete_key(const std::string& key) = 0;

  /// Where the store's other users can reach this host; empty if there is no network between.
  virtual std::string local_address() const { return {}; }
  /// A secret that all the store's users have, if there is one. Their groups then need no token.
  virtual std::optional<std::string> secret() const { return std::nullopt; }
};

/// Keys and values that processes share. Every method is atomic and may be called from any thread.
/// Input past a limit throws std::invalid_argument, and the store stays usable.
class RANKWISE_API Store : public RendezvousStore {
 public:
  using Strings = std::vector<std::string>;

  static constexpr std::size_t kMaxKeyBytes = std::size_t{8} << 10;
  static constexpr std::size_t kMaxValueBytes = std::size_t{64} << 20;
  /// The keys and values of one call together, counting 8 extra bytes for each.
  static constexpr std::size_t kMaxCallBytes = std::size_t{256} << 20;

  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;

  void set(const std::string& key, std::string_view value);
  void multi_set(const Strings& keys, const Strings& values);

  /// These wait for keys that are not set yet. TimeoutError names the missing ones.
  std::string get(const std::string& key, std::optional<Seconds> timeout = std::nullopt) final;
  Strings multi_get(const Strings& keys, std::optional<Seconds> timeout = std::nullopt);
  void wait(const Strings& keys, std::optional<Seconds> timeout = std::nullopt);

  /// Adds to a counter, kept as decimal text and 0 when missing. Returns the new value.
  std::int64_t add(const std::string& key, std::int64_t amount);

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) final;

  /// Whether all the keys are set. It does not wait.
  bool check(const Strings& keys);

  /// Returns whether the key was set.
  bool delete_key(const std::string& key) final;

  std::size_t num_keys();

  /// The default limit of a wait.
  Seconds timeout() const { return timeout_; }

 protected:
  explicit Store(Seconds timeout);

 private:
  friend class PrefixStore;

  virtual Strings execute(store::KeyRequest request, Seconds timeout) = 0;

  Seconds timeout_;
};

struct TCPStoreOptions {
  bool is_server = false;
  /// Limits the wait for the server to appear, and is the default for waits on keys.
  Seconds timeout{300};
  /// A secret that server and clients prove to each other. Default: RANKWISE_TOKEN, or the key
  /// file.
  std::optional<std::string> token{};
};

/// A store that one process serves over TCP.
class RANKWISE_API TCPStore final : public Store {
 public:
  /// A server listens on `host` alone if that is an IP address or "localhost", and otherwise on
  /// every interface. Port 0 picks a free port.
  TCPStore(const std::string& host, int port, const TCPStoreOptions& options = {});
  ~TCPStore() override;

  const std::string& host() const;
  int port() const;
  std::string local_address() const override;
  std::optional<std::string> secret() const override;

  /// On a server, returns a text that names the clients which came with a different token, if any.
  std::string refusals() const;

  /// Raises the counter `log` and sets the key `log/N` to the entry, as one step. So readers of
  /// `log/1`, `log/2` and so on see the same entries in the same order, with no gap.
  void post(const std::string& log, std::string_view entry);

  /// Has the server post the entry when this connection ends, whether by close(), a death or a
  /// silence. It replaces the entry of an earlier call.
  void post_on_disconnect(const std::string& log, std::string_view entry);

  /// For a launcher whose ranks meet at this store: some of its `world_size` ranks have ended, as
  /// `what` says. Ranks that wait for a group of that size, now or later, get a PeerLostError.
  void report_exit(int world_size, const std::vector<int>& ranks, const std::string& what);

  /// Disconnects. A server first waits, at most `linger`, for other processes to disconnect.
  /// The destructor does the same.
  void close(Seconds linger = Seconds{30});

 private:
  Strings execute(store::KeyRequest request, Seconds timeout) override;

  struct State;
  std::shared_ptr<State> state_;
};

/// A view of another store that puts `prefix` and a slash before every key.
class RANKWISE_API PrefixStore final : public Store {
 public:
  PrefixStore(const std::string& prefix, std::shared_ptr<Store> store);

  std::string local_address() const override { return store_->local_address(); }
  std::optional<std::string> secret() const override { return store_->secret(); }

 private:
  Strings execute(store::KeyRequest request, Seconds timeout) override;

  std::string prefix_;
  std::shared_ptr<Store> store_;
};

/// A store in a file, which is created if needed and never removed. The file grows with every
/// change. A damaged file, or a file system that refuses locks, is an error that changes nothing.
class RANKWISE_API FileStore final : public Store {
 public:
  explicit FileStore(const std::filesystem::path& path, Seconds timeout = Seconds{300});
  ~FileStore() override;

 private:
  Strings execute(store::KeyRequest request, Seconds timeout) override;

  class Log;
  std::shared_ptr<Log> log_;
};

}  // namespace rankwise
