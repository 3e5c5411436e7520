#include "bootstrap/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "base/deadline.h"
#include "base/environment.h"
#include "base/text.h"
#include "net/socket.h"

namespace rankwise::bootstrap {
namespace {

template <class T>
std::optional<T> given_or(const std::optional<T>& given, std::optional<T> (*variable)()) {
  return given ? given : variable();
}

std::string choose_backend(const std::string& given) {
  const bool from_variable = fold(given) == "auto";
  const std::string typed = from_variable ? env::backend().value_or(given) : given;
  std::string name = fold(typed);
  std::erase(name, ' ');
  static constexpr std::array kNames{"auto",    "shm",      "tcp",     "gloo", "ucx",
                                     "shm+tcp", "shm+gloo", "shm+ucx", "nccl"};
  if (std::ranges::count(kNames, name) > 0) return name;
  throw std::invalid_argument(
      fmt::format("{}=\"{}\" is not a backend of this library, which has {}",
                  from_variable ? "RANKWISE_BACKEND" : "backend", typed, fmt::join(kNames, ", ")));
}

void choose_device(const std::string& typed, Settings& settings) {
  std::string name = fold(typed);
  std::erase(name, ' ');
  if (name == "cpu") {
    if (settings.backend == "nccl") {
      throw std::invalid_argument("the backend nccl needs a GPU, and device is \"cpu\"");
    }
    settings.cpu_only = true;
    return;
  }
  if (settings.backend == "auto") settings.backend = "nccl";
  if (name == "cuda") return;
  settings.gpu = parse_number<int>(name.substr(name.starts_with("cuda:") ? 5 : 0));
  if (settings.gpu.value_or(-1) >= 0) return;
  throw std::invalid_argument(fmt::format(
      "device=\"{}\" is not supported; use \"cpu\", \"cuda\", or a GPU such as \"cuda:0\"", typed));
}

/// Takes what is missing from the launcher that started this process, if one did.
void complete(Settings& settings, std::optional<int>& rank, std::optional<int>& size) {
  const bool placed = settings.store || (settings.master_addr && settings.master_port);
  if (rank && size && (placed || size == 1)) return;
  const auto launch = LauncherInfo::find();
  if (!rank && !size) refuse_unknown_launcher(launch);
  if (!launch) return;
  if (!launch->fits(rank, size)) {
    if (rank && size) return;
    throw std::invalid_argument(
        fmt::format("{} is given as {}, but {} says {}={} and {}={}. Give both RANK and "
                    "WORLD_SIZE, or neither.",
                    rank ? "RANK" : "WORLD_SIZE", rank.value_or(size.value_or(0)), launch->launcher,
                    launch->rank_variable, launch->rank, launch->size_variable, launch->size));
  }
  if (!rank || !size) refuse_interactive_step(*launch);
  rank = launch->rank;
  size = launch->size;
  settings.launch = launch;
  settings.one_host = launch->one_host;
  if (placed || size == 1) return;

  if (!settings.master_addr && launch->rank == 0 && launch->first_host && !launch->on_first_host) {
    throw std::invalid_argument(fmt::format(
        "rank 0 is not on the step's first node, {}, where the others will look for it. Set "
        "MASTER_ADDR to its node.",
        *launch->first_host));
  }
  if (!settings.master_addr) {
    settings.master_addr = launch->one_host ? "127.0.0.1" : launch->first_host;
  }
  const bool has_port = settings.master_port || !launch->job.empty();
  if (!settings.master_addr || !has_port) {
    throw std::invalid_argument(
        fmt::format("{} does not say where rank 0 of this job is. Set {}{}{} for every rank.",
                    launch->launcher, settings.master_addr ? "" : "MASTER_ADDR to rank 0's host",
                    settings.master_addr || has_port ? "" : " and ",
                    has_port ? "" : "MASTER_PORT to a free port"));
  }
  if (!settings.master_port) {
    settings.init_method = launch->one_host ? Settings::OnThisHost : Settings::AtJobPort;
  }
}

void require_complete(const Settings& settings, bool has_rank, bool has_size) {
  std::vector<std::string_view> missing;
  if (!has_rank) missing.emplace_back("RANK");
  if (!has_size) missing.emplace_back("WORLD_SIZE");
  if (settings.init_method == Settings::AtMaster && (!has_size || settings.world_size > 1)) {
    if (!settings.master_addr) missing.emplace_back("MASTER_ADDR");
    if (!settings.master_port) missing.emplace_back("MASTER_PORT");
  }
  if (missing.empty()) return;
  throw std::invalid_argument(fmt::format(
      "{} {} not set. Set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as variables or "
      "as arguments, or none of them for a single rank; `rankwise run` sets them for you.",
      fmt::join(missing, ", "), missing.size() == 1 ? "is" : "are"));
}

void check_ranges(Settings& settings, const GroupOptions& options) {
  if (settings.world_size < 1 || settings.world_size > env::kMaxWorldSize) {
    throw std::invalid_argument(
        fmt::format("world_size={} is not from 1 to {}", settings.world_size, env::kMaxWorldSize));
  }
  if (settings.rank < 0 || settings.rank >= settings.world_size) {
    throw std::invalid_argument(fmt::format("{}={} is out of range: with {}={}, ranks are 0 to {}",
                                            options.rank ? "rank" : "RANK", settings.rank,
                                            options.world_size ? "world_size" : "WORLD_SIZE",
                                            settings.world_size, settings.world_size - 1));
  }
  const int port = settings.master_port.value_or(1);
  if (port < 0 || port > 65535) {
    throw std::invalid_argument(fmt::format("master_port={} is not from 0 to 65535", port));
  }
  if (port == 0 && settings.world_size > 1 && !settings.store) {
    throw std::invalid_argument(fmt::format(
        "{}=0 picks a port that the other ranks cannot know. Use `rankwise run`, or start a "
        "TCPStore on port 0 and pass on its port.",
        options.master_port ? "master_port" : "MASTER_PORT"));
  }
  if (!settings.master_addr) return;
  try {
    settings.master_addr = net::Endpoint::checked(*settings.master_addr, port).host;
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(
        fmt::format("{}={}", options.master_addr ? "master_addr" : "MASTER_ADDR", error.what()));
  }
}

/// RANKWISE_JOIN is for the launcher's job, and not for a group whose members the program names.
bool wants_to_join(const GroupOptions& options) {
  const bool is_placed = options.rank || options.world_size || options.store;
  if (!options.join) return !is_placed && env::join();
  if (*options.join && is_placed) {
    throw std::invalid_argument(
        "a process that joins a running job takes no rank, world_size or store: it needs "
        "master_addr and master_port, and gets its rank from the job");
  }
  return *options.join;
}

void find_job_hosts(Settings& settings, const GroupOptions& options) {
  constexpr std::size_t kMostHosts = 32;
  settings.master_port = given_or(options.master_port, env::master_port);
  const int port = settings.master_port.value_or(0);
  std::istringstream list(given_or(options.master_addr, env::master_addr).value_or(""));
  for (std::string host; settings.job_hosts.size() < kMostHosts && std::getline(list, host, ',');) {
    if (!trim(host).empty()) settings.job_hosts.push_back(net::Endpoint::checked(host, port).host);
  }
  if (!settings.job_hosts.empty() && port != 0) return;
  throw std::invalid_argument(
      "to join a running job, set MASTER_ADDR to one of its living hosts and MASTER_PORT to the "
      "port that it was started with, as variables or as arguments");
}

}  // namespace

Settings Settings::resolve(const GroupOptions& options) {
  Settings settings;
  settings.backend = choose_backend(options.backend);
  if (options.device) choose_device(*options.device, settings);
  settings.nccl_library = options.nccl_library;
  settings.store = options.store;
  settings.token = options.token;
  settings.encrypt = env::encrypt();
  env::port_range();  // A bad value is reported even by a job that turns out to need no port.
  settings.host_id = options.host_id.value_or(env::host_id());
  settings.timeout = options.timeout ? checked_timeout(*options.timeout) : env::timeout();
  if (settings.timeout.count() == 0) throw std::invalid_argument("timeout must be above 0 seconds");

  settings.join = wants_to_join(options);
  if (settings.join) {
    find_job_hosts(settings, options);
    return settings;
  }

  // A group that is explicitly given one rank has nothing to do with the launcher's job.
  const bool alone = options.world_size == 1;
  const bool addressed = !alone && !options.store;
  settings.master_addr =
      addressed ? given_or(options.master_addr, env::master_addr) : options.master_addr;
  settings.master_port =
      addressed ? given_or(options.master_port, env::master_port) : options.master_port;
  std::optional<int> size = given_or(options.world_size, env::world_size);
  std::optional<int> rank = alone ? options.rank.value_or(0) : given_or(options.rank, env::rank);
  if (settings.store) settings.init_method = ThroughStore;
  complete(settings, rank, size);
  settings.rank = rank.value_or(0);
  settings.world_size = size.value_or(1);

  if (rank || size || settings.master_addr || settings.master_port || settings.store) {
    require_complete(settings, rank.has_value(), size.has_value());
  }
  check_ranges(settings, options);
  if (addressed && settings.world_size > 1 && settings.init_method == AtMaster &&
      env::torchrun_holds_port() && settings.master_port == env::master_port()) {
    settings.init_method = ThroughTorchrun;
    settings.one_host = env::setting("GROUP_WORLD_SIZE") == "1";
  }
  return settings;
}

}  // namespace rankwise::bootstrap
