// Before each call on a FileStore, the process locks the file and replays its new records.

#include <fmt/format.h>

#include <map>
#include <mutex>

#include "base/deadline.h"
#include "base/process.h"
#include "rankwise/store.h"
#include "store/key_table.h"
#include "store/record_file.h"

namespace rankwise {

using store::KeyRequest;

class FileStore::Log {
 public:
  explicit Log(const std::filesystem::path& path) : file_(path) {}

  Strings execute(const KeyRequest& request, const Deadline& deadline) {
    fork_guard_.require_same_process("FileStore");
    std::optional<Strings> reply;
    std::optional<Failure> missing;
    // Another process may hold the lock for a moment, however short the caller's timeout is.
    const Deadline limit(deadline.timeout() + Seconds{2});
    poll_until(limit, [&] {
      const std::lock_guard threads(mutex_);
      if (!file_.try_lock()) return false;
      const Unlock unlock{file_};
      catch_up();
      if (!request.waits() || table_.has_all(request.keys)) {
        reply = request.changes() ? change(request) : table_.apply(request);
      } else if (deadline.passed()) {
        missing = table_.timed_out(request.keys);
      }
      return reply || missing;
    });
    if (missing) missing->raise();
    if (!reply) throw TimeoutError(fmt::format("another process keeps {} locked", file_.name()));
    return std::move(*reply);
  }

 private:
  struct Unlock {
    store::RecordFile& file;
    ~Unlock() { file.unlock(); }
  };

  /// Call it when the table may differ from the records that were read and written.
  void start_over() {
    table_ = {};
    file_.rewind();
  }

  void catch_up() try {
    file_.refresh();
    while (auto changes = file_.next()) {
      for (auto& [key, value] : *changes) {
        table_.apply(
            {value ? KeyRequest::Set : KeyRequest::Delete, {std::move(key)}, {value.value_or("")}});
      }
    }
  } catch (const std::bad_alloc&) {
    start_over();
    throw;
  }

  std::optional<std::string_view> value_of(const std::string& key) const {
    if (const std::string* value = table_.find(key)) return *value;
    return std::nullopt;
  }

  /// Records each key once, which keeps a record within the size that readers accept. It records
  /// only keys that changed, so that polling with compare_set or add does not grow the file.
  Strings change(const KeyRequest& request) try {
    std::map<std::string, std::optional<std::string>> before;
    for (const std::string& key : request.keys) before.try_emplace(key, value_of(key));
    Strings reply = table_.apply(request);
    std::vector<store::Change> changes;
    for (const auto& [key, old] : before) {
      if (const auto value = value_of(key); value != old) changes.push_back({key, value});
    }
    if (!changes.empty()) file_.append(changes);
    return reply;
  } catch (const std::invalid_argument&) {
    throw;  // The table refused the request, and is unchanged.
  } catch (...) {
    start_over();
    throw;
  }

  ForkGuard fork_guard_;
  store::RecordFile file_;
  std::mutex mutex_;
  store::KeyTable table_;
};

FileStore::FileStore(const std::filesystem::path& path, Seconds timeout) : Store(timeout) {
  try {
    log_ = make_fork_safe<Log>(path);
    num_keys();  // Reports a file that is damaged or not ours now, not at the first use.
  } catch (const Error& error) {
    throw RendezvousError(error.what());
  }
}

FileStore::~FileStore() = default;

Store::Strings FileStore::execute(KeyRequest request, Seconds timeout) {
  request.validate();
  return log_->execute(request, Deadline(timeout));
}

}  // namespace rankwise
