#include "store/record_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/failure.h"
#include "base/text.h"
#include "rankwise/store.h"

namespace rankwise::store {
namespace {

constexpr std::string_view kLine1 = "rankwise filestore 1\n";
constexpr std::string_view kLine2 = "rankwise filestore 2\n";
constexpr std::size_t kNumber = sizeof(std::uint64_t);
constexpr std::size_t kHeaderBytes = kLine2.size() + 2 * kNumber;
constexpr std::size_t kRecordHeadBytes = 3 * kNumber;
constexpr std::uint64_t kMaxBodyBytes = 2 * Store::kMaxCallBytes;

/// The checksum comes before the length. If the line is damaged into that of format 1, the first
/// record then has an impossible length.
std::string header(std::uint64_t settled) {
  return std::string(kLine2) + encode(fingerprint(encode(settled)), settled);
}

/// The length has a checksum apart from the body's, so that a damaged length cannot pass for a
/// torn record. It covers the previous record's too, which exposes a record that is out of place.
std::string record_head(std::uint64_t previous, std::uint64_t length, std::uint64_t of_body) {
  return encode(length, of_body, fingerprint(encode(previous, length, of_body)));
}

std::uint64_t chain_of(std::string_view head) {
  return decode<std::uint64_t>(head.substr(2 * kNumber));
}

std::optional<Change> read_change(Reader& in) try {
  const auto key = in.get<std::string_view>();
  const auto is_set = in.get<std::uint8_t>();
  const auto value = in.get<std::string_view>();
  if (key.size() > Store::kMaxKeyBytes || is_set > 1 || (is_set == 0 && !value.empty())) return {};
  return Change{std::string(key), is_set == 1 ? std::optional(value) : std::nullopt};
} catch (const Error&) {
  return {};
}

/// Returns nothing if the body is malformed.
std::optional<std::vector<Change>> read_changes(std::string_view body) {
  std::vector<Change> changes;
  Reader in(body);
  do {
    auto change = read_change(in);
    if (!change) return {};
    changes.push_back(std::move(*change));
  } while (!in.rest().empty());
  return changes;
}

bool starts_with_format_1_record(std::string_view bytes) {
  if (bytes.size() < kNumber) return false;
  const auto length = decode<std::uint64_t>(bytes);
  return length <= bytes.size() - kNumber && read_changes(bytes.substr(kNumber, length));
}

/// Format 1 has no checksums. A record that runs past the end of the file is not torn if it would
/// be whole with a shorter length: some of its entries lead to the end, or to another record.
bool is_whole_but_for_its_length(std::string_view rest) {
  for (Reader in(rest); read_change(in);) {
    if (in.rest().empty() || starts_with_format_1_record(in.rest())) return true;
  }
  return false;
}

bool set_lock(const Fd& file, short type) {
  struct flock range {};
  range.l_type = type;
  return fcntl(file.get(), F_OFD_SETLK, &range) == 0;
}

/// Makes a new file's name durable. A directory that may not be read cannot be synced.
void sync_directory(const std::filesystem::path& path) {
  const Fd directory(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (directory) fsync(directory.get());
}

}  // namespace

RecordFile::RecordFile(const std::filesystem::path& path)
    : name_(path.string()), file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
  if (!file_) throw_errno(fmt::format("open the FileStore {}", name_));
  std::error_code ignored;
  absolute_ = std::filesystem::absolute(path, ignored);
}

bool RecordFile::try_lock() {
  if (set_lock(file_, F_WRLCK)) return true;
  if (errno != EAGAIN && errno != EACCES) throw_errno("lock " + name_);
  return false;
}

void RecordFile::unlock() noexcept { set_lock(file_, F_UNLCK); }

Error RecordFile::damaged(std::uint64_t offset, std::string_view how) const {
  return Error(
      fmt::format("the FileStore {} is damaged at byte {}: {}. It was left unchanged; restore it "
                  "from a copy, or use a new path.",
                  name_, offset, how));
}

std::string RecordFile::read_at(std::uint64_t offset, std::uint64_t size) const {
  std::string bytes(size, '\0');
  errno = EIO;  // What a short read means.
  if (pread(file_.get(), bytes.data(), size, static_cast<off_t>(offset)) != std::ssize(bytes)) {
    throw_errno("read " + name_);
  }
  return bytes;
}

void RecordFile::write_at(std::uint64_t offset, std::string_view bytes) {
  errno = ENOSPC;  // What a short write means.
  const auto start = static_cast<off_t>(offset);
  if (pwrite(file_.get(), bytes.data(), bytes.size(), start) != std::ssize(bytes)) {
    throw_errno("write " + name_);
  }
}

void RecordFile::refresh() {
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) throw_errno("read " + name_);
  if (!S_ISREG(status.st_mode)) throw Error(fmt::format("{} is not a regular file", name_));
  // Processes that open the path from now on would see other keys than this one does.
  if (struct stat named{}; stat(absolute_.c_str(), &named) == 0 && named.st_ino != status.st_ino) {
    throw Error(fmt::format("{} was replaced by another file while in use", name_));
  }
  size_ = status.st_size;
  if (size_ < position_) throw Error(fmt::format("{} was cut short while in use", name_));
  if (size_ == 0) {
    write_at(0, header(kHeaderBytes));
    size_ = kHeaderBytes;
    sync_directory(absolute_.parent_path());
  }
  read_header();
}

void RecordFile::read_header() {
  const std::string found = read_at(0, std::min<std::uint64_t>(size_, kHeaderBytes));
  const int format = found.starts_with(kLine2) ? 2 : found.starts_with(kLine1) ? 1 : 0;
  if (position_ == 0) {
    if (format == 0) {
      throw Error(
          fmt::format("{} is damaged, or not a FileStore that this version of rankwise can read; "
                      "it was left unchanged",
                      name_));
    }
    format_ = format;
  }
  if (format != format_) throw damaged(0, "its first line has changed");
  settled_ = 0;
  if (format_ == 2) {
    if (found.size() < kHeaderBytes) throw damaged(size_, "it ends inside its header");
    settled_ = decode<std::uint64_t>(found.substr(kHeaderBytes - kNumber));
    if (found != header(settled_)) throw damaged(kLine2.size(), "its header fails its checksum");
  }
  if (position_ > 0) return;
  position_ = format_ == 2 ? kHeaderBytes : kLine1.size();
  chain_ = 0;
}

std::size_t RecordFile::read_format_1() {
  const std::uint64_t left = size_ - position_;
  if (left < kNumber) return 0;
  const auto length = decode<std::uint64_t>(read_at(position_, kNumber));
  if (length > kMaxBodyBytes) throw damaged(position_, "a record has an impossible length");
  body_ = read_at(position_ + kNumber, std::min(length, left - kNumber));
  if (body_.size() == length) return kNumber;
  if (is_whole_but_for_its_length(body_)) throw damaged(position_, "a record has a wrong length");
  return 0;
}

std::size_t RecordFile::read_format_2() {
  const std::uint64_t left = size_ - position_;
  if (left < kRecordHeadBytes) return 0;
  const std::string head = read_at(position_, kRecordHeadBytes);
  Reader in(head);
  const auto length = in.get<std::uint64_t>();
  const auto of_body = in.get<std::uint64_t>();
  if (head != record_head(chain_, length, of_body) || length > kMaxBodyBytes) {
    throw damaged(position_, "a record's head fails its checksum");
  }
  if (length > left - kRecordHeadBytes) return 0;
  body_ = read_at(position_ + kRecordHeadBytes, length);
  if (fingerprint(body_) != of_body) throw damaged(position_, "a record fails its checksum");
  chain_ = chain_of(head);
  return kRecordHeadBytes;
}

std::optional<std::vector<Change>> RecordFile::next() {
  const std::size_t head_bytes = format_ == 2 ? read_format_2() : read_format_1();
  if (head_bytes == 0) {
    std::string().swap(body_);
    if (position_ >= settled_) return std::nullopt;
    throw damaged(size_, fmt::format("it was cut short, from at least {} bytes", settled_));
  }
  auto changes = read_changes(body_);
  if (!changes) throw damaged(position_, "a record is malformed");
  position_ += head_bytes + body_.size();
  return changes;
}

void RecordFile::append(const std::vector<Change>& changes) {
  Writer out;
  for (const auto& [key, value] : changes) out.put(key, value.has_value(), value.value_or(""));
  const std::string body = out.take();
  const std::string head = format_ == 2 ? record_head(chain_, body.size(), fingerprint(body))
                                        : encode(std::uint64_t{body.size()});
  if (size_ > position_ && ftruncate(file_.get(), static_cast<off_t>(position_)) != 0) {
    throw_errno("write " + name_);
  }
  if (format_ == 2) write_at(0, header(position_));
  write_at(position_, head + body);
  if (fdatasync(file_.get()) != 0) throw_errno("write " + name_);
  size_ = position_ += head.size() + body.size();
  if (format_ == 2) chain_ = chain_of(head);
}

}  // namespace rankwise::store
