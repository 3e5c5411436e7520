// FileStore. The file is the line "rankwise filestore 1", then one record per change: a 64-bit
// length and that many bytes, holding for each changed key its name, whether it is set, and its
// value, in the encoding of base/wire.h. Every process replays the records under a lock. A record
// that a crash cut short never took effect, and the next change overwrites it.

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>

#include "base/deadline.h"
#include "base/process.h"
#include "rankwise/store.h"
#include "store/key_table.h"

namespace rankwise {

using store::Request;

class FileStore::Log {
 public:
  explicit Log(const std::filesystem::path& path)
      : name_(path.string()), file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
    if (!file_) throw_errno(fmt::format("open the FileStore {}", name_));
  }

  Strings execute(const Request& request, const Deadline& deadline) {
    origin_.require_same_process("FileStore");
    std::optional<Strings> reply;
    std::optional<Failure> missing;
    // Another process may hold the lock for a moment, however short the caller's timeout is.
    const Deadline limit(deadline.timeout() + Seconds{2});
    poll_until(limit, [&] {
      const std::lock_guard threads(mutex_);
      if (!set_lock(F_WRLCK)) return false;
      const Unlock unlock{*this};
      catch_up();
      if (!request.waits() || table_.has_all(request.keys)) {
        reply = request.changes() ? change(request) : table_.apply(request);
      } else if (deadline.passed()) {
        missing = table_.timed_out(request.keys);
      }
      return reply || missing;
    });
    if (missing) missing->raise();
    if (!reply) throw TimeoutError(fmt::format("another process keeps {} locked", name_));
    return std::move(*reply);
  }

 private:
  static constexpr std::string_view kHeader = "rankwise filestore 1\n";

  struct Unlock {
    Log& log;
    ~Unlock() { log.set_lock(F_UNLCK); }
  };

  bool set_lock(short type) {
    struct flock range {};
    range.l_type = type;
    if (fcntl(file_.get(), F_OFD_SETLK, &range) == 0) return true;
    if (type != F_UNLCK && errno != EAGAIN && errno != EACCES) throw_errno("lock " + name_);
    return false;
  }

  std::string read_at(std::size_t offset, std::size_t size) const {
    std::string bytes(size, '\0');
    if (pread(file_.get(), bytes.data(), size, static_cast<off_t>(offset)) != std::ssize(bytes)) {
      throw_errno("read " + name_);
    }
    return bytes;
  }

  void append(std::string_view bytes) {
    const auto offset = static_cast<off_t>(replayed_);
    errno = ENOSPC;  // What a short write means.
    if (ftruncate(file_.get(), offset) != 0 ||
        pwrite(file_.get(), bytes.data(), bytes.size(), offset) != std::ssize(bytes)) {
      table_ = {};  // It is ahead of the file now, so start over.
      replayed_ = 0;
      throw_errno("write " + name_);
    }
    replayed_ += bytes.size();
  }

  void catch_up() {
    struct stat status {};
    if (fstat(file_.get(), &status) != 0) throw_errno("read " + name_);
    const auto size = static_cast<std::size_t>(status.st_size);
    if (size < replayed_) throw Error(fmt::format("{} was cut short while in use", name_));
    if (size == 0) return append(kHeader);
    if (replayed_ == 0) {
      if (read_at(0, std::min(size, kHeader.size())) != kHeader) {
        throw Error(
            fmt::format("{} is not a FileStore that this version of rankwise can read; it "
                        "was left unchanged",
                        name_));
      }
      replayed_ = kHeader.size();
    }
    while (size - replayed_ >= sizeof(std::uint64_t)) {
      const auto length = decode<std::uint64_t>(read_at(replayed_, sizeof(std::uint64_t)));
      if (length > 2 * kMaxCallBytes) throw damaged();
      if (length > size - replayed_ - sizeof length) break;
      replay(read_at(replayed_ + sizeof length, length));
      replayed_ += sizeof length + length;
    }
  }

  Error damaged() const {
    return Error(fmt::format("the FileStore {} is damaged at byte {}", name_, replayed_));
  }

  void replay(std::string_view record) try {
    for (Reader in(record); !in.rest().empty();) {
      auto key = in.get<std::string>();
      const auto verb = in.get<bool>() ? Request::Set : Request::Delete;
      table_.apply({verb, {std::move(key)}, {in.get<std::string_view>()}});
    }
  } catch (const Error&) {
    throw damaged();
  }

  std::optional<std::string_view> value_of(const std::string& key) const {
    if (const std::string* value = table_.find(key)) return *value;
    return std::nullopt;
  }

  /// Records each key once, which keeps a record within the size that catch_up() believes, and only
  /// if it changed, so that polling with compare_set or add does not grow the file.
  Strings change(const Request& request) {
    std::map<std::string, std::optional<std::string>> before;
    for (const std::string& key : request.keys) before.try_emplace(key, value_of(key));
    Strings reply = table_.apply(request);
    Writer changes;
    for (const auto& [key, old] : before) {
      const auto value = value_of(key);
      if (value != old) changes.put(key, value.has_value(), value.value_or(""));
    }
    if (const std::string record = changes.take(); !record.empty()) append(encode(record));
    return reply;
  }

  Origin origin_;
  std::string name_;
  Fd file_;
  std::mutex mutex_;
  store::KeyTable table_;
  std::size_t replayed_ = 0;
};

FileStore::FileStore(const std::filesystem::path& path, Seconds timeout) : Store(timeout) {
  try {
    log_ = make_fork_safe<Log>(path);
    num_keys();  // Reports a file that is not ours now, not at the first use.
  } catch (const Error& error) {
    throw RendezvousError(error.what());
  }
}

FileStore::~FileStore() = default;

Store::Strings FileStore::execute(Request request, Seconds timeout) {
  request.validate();
  return log_->execute(request, Deadline(timeout));
}

}  // namespace rankwise
