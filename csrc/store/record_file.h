#pragma once

// The file behind a FileStore: a header, then one record for each change. docs/store.md has the
// two formats.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/process.h"

namespace rankwise::store {

/// What a record says about one key.
struct Change {
  std::string key;
  std::optional<std::string_view> value;  ///< Empty if the key was deleted.
};

/// One process's position in the file. Everything but the constructor needs the file's lock.
/// Damage throws Error, and is never written over.
class RecordFile {
 public:
  explicit RecordFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }

  /// Returns false if another process has the lock.
  bool try_lock();
  void unlock() noexcept;

  /// Checks the header and the file's size. It gives an empty file its header.
  void refresh();

  /// The next record as of refresh(), or nothing at the end. Its values last until the next call.
  std::optional<std::vector<Change>> next();

  /// Call it only after next() has reached the end. It replaces a torn last record, and syncs the
  /// file.
  void append(const std::vector<Change>& changes);

  /// Makes next() start over, after a refresh().
  void rewind() { position_ = 0; }

 private:
  std::string read_at(std::uint64_t offset, std::uint64_t size) const;
  void write_at(std::uint64_t offset, std::string_view bytes);
  void read_header();
  /// These read a record into `body_`, and return the bytes before its body, or 0 if it is torn.
  std::size_t read_format_1();
  std::size_t read_format_2();
  Error damaged(std::uint64_t offset, std::string_view how) const;

  std::string name_;
  std::filesystem::path absolute_;
  Fd file_;
  int format_ = 0;
  std::uint64_t size_ = 0;
  std::uint64_t settled_ = 0;   ///< The header says that the records before this are complete.
  std::uint64_t position_ = 0;  ///< The end of the last record that was read or written.
  std::uint64_t chain_ = 0;     ///< That record's second checksum.
  std::string body_;
};

}  // namespace rankwise::store
