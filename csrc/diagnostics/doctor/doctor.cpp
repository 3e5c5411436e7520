#include "rankwise/examine.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <uv.h>

#include <array>
#include <functional>

#include "backends/nccl/backend.h"
#include "base/environment.h"
#include "bootstrap/settings.h"
#include "coordinator/connect.h"
#include "gpu/device.h"
#include "init/modules.h"
#include "net/address.h"
#include "net/key_file.h"
#include "rankwise/world.h"

namespace rankwise {
namespace {

using bootstrap::Settings;

/// Two threads form a group and add two numbers, which needs everything that real ranks need.
std::string try_backend(const std::string& backend) {
  const auto store = std::make_shared<TCPStore>(
      "127.0.0.1", 0, TCPStoreOptions{.is_server = true, .token = net::make_secret()});
  std::array<std::string, 2> problems;
  const auto take_part = [&](int rank) {
    try {
      const Group group({.backend = backend,
                         .rank = rank,
                         .world_size = 2,
                         .store = store,
                         .timeout = Seconds{10}});
      std::array<int, 1> number{rank + 1};
      group.all_reduce(number);
      if (number[0] != 3) problems[rank] = fmt::format("1 + 2 came to {}", number[0]);
      group.close();
    } catch (const std::exception& error) {
      problems[rank] = error.what();
    }
  };
  // Both are new threads, because an interrupt could take the caller away before the other had
  // ended.
  std::thread first = start_thread("rankwise-trial", [&] { take_part(0); });
  try {
    start_thread("rankwise-trial", [&] { take_part(1); }).join();
  } catch (const Error&) {
    first.join();
    throw;
  }
  first.join();
  for (const std::string& problem : problems) {
    if (!problem.empty()) throw Error(problem);
  }
  return "two trial ranks have summed over it";
}

std::string describe_init_method(const Settings& settings) {
  const net::Endpoint master{settings.master_addr.value_or(""), settings.master_port.value_or(0)};
  switch (settings.init_method) {
    case Settings::AtMaster:
      return "at " + coordinator::launcher_store(master).value_or(master).describe();
    case Settings::ThroughStore:
      return "through the given store";
    case Settings::ThroughTorchrun:
      return "through the agent at " + master.describe();
    case Settings::OnThisHost:
      return "on this host";
    case Settings::AtJobPort:
      return fmt::format("on {}, at a port that follows from the job's id", master.host);
  }
  return {};
}

std::string describe_launcher(const Settings& settings) {
  const char* name = settings.launch                       ? settings.launch->launcher
                     : env::setting("TORCHELASTIC_RUN_ID") ? "torchrun"
                     : env::launcher_store()               ? "rankwise run"
                     : env::world_size()                   ? "RANK and WORLD_SIZE"
                                                           : "none";
  if (settings.world_size == 1) return fmt::format("{}: a group would have one rank", name);
  return fmt::format("{}: rank {} of {}, meeting {}", name, settings.rank, settings.world_size,
                     describe_init_method(settings));
}

std::string describe_address(const GroupOptions& options) {
  const auto host = options.master_addr ? options.master_addr : get_master_addr();
  std::string why;
  const std::string route =
      host ? net::address_towards(net::Endpoint::checked(*host, 0).host, why) : "127.0.0.1";
  if (route.empty()) throw Error(fmt::format("there is no way to {}: {}", *host, why));
  if (const auto names = env::socket_interfaces(); !names.empty()) {
    return net::interface_address(names, route) + ", by GLOO_SOCKET_IFNAME";
  }
  if (!host) {
    return fmt::format("{}. With a MASTER_ADDR, whichever of these leads there: {}", route,
                       net::describe_interfaces());
  }
  if (net::is_loopback(route) && !net::Endpoint{*host}.is_loopback()) {
    return fmt::format("{}, or the address at which other hosts reach {}", route, *host);
  }
  return fmt::format("{}, which leads to {}", route, *host);
}

std::string describe_secret(const GroupOptions& options) {
  if (options.token) return "the given token";
  if (env::token()) return "RANKWISE_TOKEN";
  const std::filesystem::path path = net::KeyFile::open().path;
  return fmt::format("the key file {}{}", path.string(),
                     path == net::KeyFile::usual_path()
                         ? ""
                         : ", which serves only this host, since the usual one cannot be made");
}

std::string describe_encryption() {
  return fmt::format(
      "TLS 1.3 for {}. The backends gloo, ucx and nccl do not encrypt their data",
      env::encrypt() ? "all that leaves this host" : "all but arrays, since RANKWISE_ENCRYPT is 0");
}

}  // namespace

std::vector<Finding> examine(const GroupOptions& options) {
  std::vector<Finding> findings;
  const auto find = [&](const char* topic, const std::function<std::string()>& look) {
    try {
      findings.push_back({topic, true, look()});
    } catch (const std::exception& error) {
      findings.push_back({topic, false, error.what()});
    }
  };
  find("libraries", [] {
    const std::string_view openssl =
        OpenSSL_version(OPENSSL_VERSION);  // A date follows its number.
    return fmt::format("libuv {}, {}", uv_version_string(),
                       openssl.substr(0, openssl.find(' ', openssl.find(' ') + 1)));
  });
  find("simd", [] { return std::string(simd_level()); });
  find("shm", [] { return try_backend("shm"); });
  find("tcp", [] { return try_backend("tcp"); });
  find("gloo", [] { return try_backend("gloo"); });
  find("ucx", [] {
    const std::string trial = try_backend("ucx");
    return trial + ". " + init::start_transport("ucx", "127.0.0.1")->describe();
  });
  find("nccl", [&] {
    const std::string library = backends::nccl::describe(options.nccl_library);
    const int gpus = gpu::count_devices();
    return fmt::format("{}, with {} GPU{}", library, gpus, gpus == 1 ? "" : "s");
  });
  find("launcher", [&] { return describe_launcher(Settings::resolve(options)); });
  find("address", [&] { return describe_address(options); });
  find("secret", [&] { return describe_secret(options); });
  find("encryption", describe_encryption);
  return findings;
}

int count_gpus() {
  try {
    return gpu::count_devices();
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace rankwise
