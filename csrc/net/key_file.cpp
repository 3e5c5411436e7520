#include "net/key_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <optional>

#include "base/environment.h"
#include "base/failure.h"
#include "base/process.h"
#include "base/text.h"
#include "net/secret.h"
#include "rankwise/error.h"

namespace rankwise::net {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxKeyBytes = 4096;

fs::path home_folder() {
  if (const auto home = env::folder("HOME")) return *home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? found->pw_dir : "/nonexistent";
}

/// Returns nothing if this user cannot see such a file.
std::optional<KeyFile> read_key(const fs::path& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat about {};
  if (!file) {
    const int error = errno;
    if (error == ENOENT || stat(path.c_str(), &about) != 0) return std::nullopt;
    errno = error;
  }
  std::string text(kMaxKeyBytes + 1, '\0');
  const ssize_t size = file ? ::read(file.get(), text.data(), text.size()) : -1;
  if (size < 0 || fstat(file.get(), &about) != 0) throw_errno("read the key file " + path.string());
  if ((about.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw Error(fmt::format(
        "the key file {0} is open to other users, who could join your jobs with it. Run `chmod 600 "
        "{0}`, or delete it to get a new key.",
        path.string()));
  }
  text.resize(size);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);  // Some editors write a byte order mark.
  if (trim(text).empty() || static_cast<std::size_t>(size) > kMaxKeyBytes) {
    throw Error(fmt::format(
        "the key file {} is {}. Copy it again from another host, or delete it to get a new key.",
        path.string(), trim(text).empty() ? "empty" : "over 4 KiB"));
  }
  return KeyFile{path, text};
}

/// Many ranks may do this at once, on several hosts. The first link wins, and is a whole file.
std::optional<KeyFile> read_or_create_key(const fs::path& path) {
  if (auto found = read_key(path)) return found;
  const std::string text = make_secret() + '\n';
  std::string draft = path.string() + ".XXXXXX";
  if (const Fd file{mkostemp(draft.data(), O_CLOEXEC)}) {
    if (::write(file.get(), text.data(), text.size()) == std::ssize(text) &&
        fsync(file.get()) == 0) {
      [[maybe_unused]] const int lost_the_race = link(draft.c_str(), path.c_str());
    }
    unlink(draft.c_str());
  } else if (errno == EMFILE || errno == ENFILE) {
    throw_errno("create the key file " + path.string());
  }
  return read_key(path);
}

/// Any user could have made a folder of that name.
bool is_own_folder(const fs::path& folder) {
  struct stat about {};
  return lstat(folder.c_str(), &about) == 0 && S_ISDIR(about.st_mode) &&
         about.st_uid == geteuid() && (about.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

}  // namespace

fs::path KeyFile::usual_path() {
  const auto config = env::folder("XDG_CONFIG_HOME");
  return (config ? fs::path(*config) : home_folder() / ".config") / "rankwise" / "key";
}

KeyFile KeyFile::open() {
  const fs::path usual = usual_path();
  // A missing home is not created. If these fail, so does the creation of the file.
  std::error_code ignored;
  if (const auto config = env::folder("XDG_CONFIG_HOME")) fs::create_directories(*config, ignored);
  mkdir(usual.parent_path().parent_path().c_str(), S_IRWXU);
  mkdir(usual.parent_path().c_str(), S_IRWXU);
  if (auto key = read_or_create_key(usual)) return *key;

  // TMPDIR would not do, since launchers set it for each task.
  for (const char* root : {"/tmp", "/dev/shm"}) {
    const fs::path folder = fmt::format("{}/rankwise-{}", root, geteuid());
    mkdir(folder.c_str(), S_IRWXU);
    if (!is_own_folder(folder)) continue;
    if (auto key = read_or_create_key(folder / "key")) return *key;
  }
  throw Error(fmt::format(
      "cannot create the key file {}, nor one in /tmp or /dev/shm. Set RANKWISE_TOKEN to the same "
      "secret for all ranks, or XDG_CONFIG_HOME to a folder that you can write to.",
      usual.string()));
}

}  // namespace rankwise::net
