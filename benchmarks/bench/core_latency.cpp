#include "core_latency.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <system_error>

namespace bench {
namespace {

constexpr std::size_t kBytes = 4096;

int open_peers(std::uint64_t address) {
  const std::string path = fmt::format("/proc/{}/fd/{}", address >> 32, address & 0xffffffff);
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

}  // namespace

LatencyProbe::LatencyProbe() : LatencyProbe(memfd_create("hop", MFD_CLOEXEC), true) {}
LatencyProbe::LatencyProbe(std::uint64_t address) : LatencyProbe(open_peers(address), false) {}

LatencyProbe::LatencyProbe(int file, bool leads) : file_(file), leads_(leads) {
  void* memory = file < 0 || ftruncate(file, kBytes) != 0
                     ? MAP_FAILED
                     : mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            "--hop and --limits need shared memory");
  }
  flags_ = static_cast<Flag*>(memory);
}

LatencyProbe::~LatencyProbe() {
  munmap(flags_, kBytes);
  close(file_);
}

std::uint64_t LatencyProbe::address() const { return std::uint64_t(getpid()) << 32 | file_; }

double LatencyProbe::nanoseconds() {
  constexpr int kTrips = 100;
  std::array<double, 5> times{};
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (int trip = 0; trip < kTrips; ++trip) {
      ++turn_;
      if (leads_) flags_[0].turn.store(turn_, std::memory_order_release);
      while (flags_[leads_ ? 1 : 0].turn.load(std::memory_order_acquire) != turn_) {
      }
      if (!leads_) flags_[1].turn.store(turn_, std::memory_order_release);
    }
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    time = took.count() / (2 * kTrips);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace bench
