#include "base/limits.h"

#include <fmt/format.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "base/failure.h"
#include "base/process.h"

namespace rankwise {
namespace {

std::optional<rlim_t> limit_of(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

/// The mapping counts against both limits, and takes no pages.
void* map(std::size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0);
}

std::atomic<std::size_t> headroom{std::size_t{8} << 20};

}  // namespace

std::string explain_errno(int error) {
  if (error == EMFILE) {
    return fmt::format("out of descriptors; raise `ulimit -n`, which is {}",
                       limit_of(RLIMIT_NOFILE).value_or(0));
  }
  if (error == ENFILE) return "the host is out of descriptors; raise the sysctl fs.file-max";
  if (const auto bytes = limit_of(RLIMIT_AS); bytes && error == ENOMEM) {
    return fmt::format("out of address space; raise `ulimit -v`, which is {} KiB", *bytes >> 10);
  }
  if (const auto bytes = limit_of(RLIMIT_DATA); bytes && error == ENOMEM) {
    return fmt::format("out of memory; raise `ulimit -d`, which is {} KiB", *bytes >> 10);
  }
  if (const auto bytes = limit_of(RLIMIT_FSIZE); bytes && error == EFBIG) {
    return fmt::format("the file is too large; raise `ulimit -f`, which allows {} bytes", *bytes);
  }
  return std::generic_category().message(error);
}

bool memory_is_limited() { return limit_of(RLIMIT_AS) || limit_of(RLIMIT_DATA); }

bool has_memory(std::size_t bytes) {
  if (!memory_is_limited()) return true;
  void* trial = map(bytes);
  if (trial == MAP_FAILED) return false;
  munmap(trial, bytes);
  return true;
}

std::size_t available_memory() {
  std::ifstream in("/proc/meminfo");
  std::size_t total = 0;
  std::string name;
  std::string unit;
  for (std::size_t kibibytes = 0; std::getline(in >> name >> kibibytes, unit);) {
    if (name == "MemAvailable:" || name == "SwapFree:") total += kibibytes << 10;
  }
  return total > 0 ? total : SIZE_MAX;
}

std::size_t memory_headroom() { return headroom; }

void raise_memory_headroom(std::size_t bytes) { headroom = std::max(headroom.load(), bytes); }

MemoryReserve::MemoryReserve(std::size_t bytes) : start_(map(bytes)), bytes_(bytes) {
  if (start_ == MAP_FAILED) throw_errno("reserve memory");
}

void MemoryReserve::release() {
  if (bytes_ > 0) munmap(start_, std::exchange(bytes_, 0));
}

void require_memory(std::size_t bytes, std::string_view action) {
  if (!has_memory(bytes)) throw_errno(action);
}

void require_descriptors(int count, std::string_view action) {
  std::vector<Fd> trials;
  trials.reserve(count);
  for (int i = 0; i < count; ++i) {
    if (!trials.emplace_back(eventfd(0, EFD_CLOEXEC))) throw_errno(action);
  }
}

}  // namespace rankwise
