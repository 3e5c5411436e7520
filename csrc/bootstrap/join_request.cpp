#include "bootstrap/join_request.h"

#include <sys/stat.h>

#include <fstream>

namespace rankwise::bootstrap {
namespace {

/// The key is equal for processes that can pass memory to each other: those of one running kernel
/// and one network namespace, which is the scope of abstract sockets. Host names would mislead.
std::string host_key(const std::string& host_id) {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return encode(boot, network.st_ino, host_id);
}

}  // namespace

coordinator::JoinRequest join_request_of(const Settings& settings) {
  return {std::string(version()),
          settings.global_rank(settings.rank),
          settings.world_size,
          settings.backend,
          host_key(settings.host_id),
          settings.across_launches ? "" : job_id(),
          settings.across_launches || settings.join ? "" : launch_id(settings.world_size),
          settings.encrypt,
          coordinator::RankRuns::of(settings.global_ranks)};
}

std::shared_ptr<net::Loop> loop_for(const Settings& settings) {
  // A process may be in hundreds of independent groups.
  return settings.independent ? net::Loop::shared() : std::make_shared<net::Loop>();
}

}  // namespace rankwise::bootstrap
