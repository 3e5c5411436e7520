#include "rankwise/detail/topology.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace rankwise::detail {
namespace {

namespace fs = std::filesystem;

/// Reads a list such as "0-7,64-71". Returns its first CPU if it holds all of `cpus`, or else -1.
int domain_holding(const std::vector<int>& cpus, const fs::path& list) {
  std::ifstream in(list);
  int lowest = -1;
  std::ptrdiff_t held = 0;
  for (int first = 0; in >> first; in.ignore()) {
    int last = first;
    if (in.peek() == '-') in.ignore() >> last;
    if (lowest < 0) lowest = first;
    held += std::ranges::upper_bound(cpus, last) - std::ranges::lower_bound(cpus, first);
  }
  return held == std::ssize(cpus) ? lowest : -1;
}

/// A CPU's folder has a link to its NUMA node, such as "node1".
fs::path numa_node_of(const fs::path& cpu) {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(cpu, absent)) {
    if (entry.path().filename().string().starts_with("node")) return entry.path();
  }
  return cpu / "node";
}

/// The quota of one control group, in either version's files. "max" and -1 mean that it has none.
std::optional<CpuQuota> quota_in(const fs::path& cgroup) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  struct stat status {};
  if (quota <= 0 || period <= 0 || stat(cgroup.c_str(), &status) != 0) return std::nullopt;
  return CpuQuota{status.st_ino, quota / period};
}

}  // namespace

Locality locality_of(const std::vector<int>& cpus, const std::string& root) {
  if (cpus.empty()) return {};
  const fs::path cpu = fmt::format("{}/sys/devices/system/cpu/cpu{}", root, cpus.front());
  return {{domain_holding(cpus, cpu / "topology/core_siblings_list"),
           domain_holding(cpus, numa_node_of(cpu) / "cpulist"),
           domain_holding(cpus, cpu / "cache/index3/shared_cpu_list"),
           domain_holding(cpus, cpu / "topology/thread_siblings_list")}};
}

std::optional<CpuQuota> cpu_quota(const std::string& root) {
  std::optional<CpuQuota> tightest;
  std::ifstream in(root + "/proc/self/cgroup");
  std::string controllers;
  std::string path;
  // A line is "0::/path" in version 2, and such as "4:cpu,cpuacct:/path" in version 1.
  for (int number = 0;
       std::getline(std::getline((in >> number).ignore(), controllers, ':'), path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    // A container may have its own group at the top, and then the longer paths do not exist.
    const fs::path top = root + "/sys/fs/cgroup" + (controllers.empty() ? "" : "/cpu");
    for (fs::path below = fs::path(path).relative_path();; below = below.parent_path()) {
      const auto quota = quota_in(top / below);
      if (quota && (!tightest || quota->cpus <= tightest->cpus)) tightest = quota;
      if (below.empty()) break;
    }
  }
  return tightest;
}

}  // namespace rankwise::detail
