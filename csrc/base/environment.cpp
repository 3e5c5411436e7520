#include "base/environment.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <sstream>
#include <stdexcept>

#include "base/text.h"

namespace rankwise::env {
namespace {

std::optional<std::string> raw(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  return value;
}

[[noreturn]] void reject(const char* name, const std::string& value, std::string_view wanted) {
  throw std::invalid_argument(fmt::format("{}=\"{}\" is not {}", name, value, wanted));
}

Seconds seconds(const char* name, double fallback) {
  const auto text = setting(name);
  if (!text) return Seconds{fallback};
  const auto value = parse_number<double>(*text);
  if (!value || !(*value > 0)) reject(name, *text, "a positive number of seconds");
  return Seconds{*value};
}

bool flag(const char* name, bool fallback) {
  const auto typed = setting(name);
  if (!typed) return fallback;
  const std::string word = fold(*typed);
  if (word == "1" || word == "true" || word == "on" || word == "yes") return true;
  if (word == "0" || word == "false" || word == "off" || word == "no") return false;
  reject(name, *typed, "1 or 0");
}

}  // namespace

std::optional<std::string> setting(const char* name) {
  const std::string value(trim(raw(name).value_or("")));
  if (value.empty()) return std::nullopt;
  return value;
}

std::optional<int> integer(const char* name, int least, int most) {
  const auto text = raw(name);
  if (!text) return std::nullopt;
  const auto value = parse_number<int>(trim(*text));
  if (!value || *value < least || *value > most) {
    reject(name, *text, fmt::format("a whole number from {} to {}", least, most));
  }
  return value;
}

std::optional<std::string> folder(const char* name) {
  const auto path = setting(name);
  return path && path->starts_with('/') ? path : std::nullopt;
}

std::optional<int> rank() { return integer("RANK", 0, kMaxWorldSize - 1); }
std::optional<int> world_size() { return integer("WORLD_SIZE", 1, kMaxWorldSize); }
std::optional<int> local_rank() { return integer("LOCAL_RANK", 0, kMaxWorldSize - 1); }
std::optional<int> master_port() { return integer("MASTER_PORT", 0, 65535); }

std::optional<std::string> master_addr() {
  const auto text = raw("MASTER_ADDR");
  if (text && trim(*text).empty()) reject("MASTER_ADDR", *text, "a host name or an IP address");
  return setting("MASTER_ADDR");
}

std::optional<std::string> backend() { return setting("RANKWISE_BACKEND"); }
std::optional<std::string> token() { return setting("RANKWISE_TOKEN"); }
Seconds timeout() { return seconds("RANKWISE_TIMEOUT", 600); }
Seconds heartbeat_timeout() { return seconds("RANKWISE_HEARTBEAT_TIMEOUT", 60); }
std::optional<std::string> log_level() { return setting("RANKWISE_LOG"); }
std::optional<std::string> mesh() { return setting("RANKWISE_MESH"); }
std::string host_id() { return setting("RANKWISE_HOST_ID").value_or(""); }

bool token_is_launchers() { return token() && token() == setting("RANKWISE_JOB_TOKEN"); }

bool join() { return flag("RANKWISE_JOIN", false); }
bool encrypt() { return flag("RANKWISE_ENCRYPT", true); }

std::optional<PortRange> port_range() {
  const auto text = setting("RANKWISE_PORT_RANGE");
  if (!text) return std::nullopt;
  const std::string_view both = *text;
  const std::size_t dash = both.find_first_of("-:");
  const auto first = parse_number<int>(trim(both.substr(0, dash)));
  const auto last = dash == both.npos ? first : parse_number<int>(trim(both.substr(dash + 1)));
  if (!first || !last || *first < 1 || *first > *last || *last > 65535)
    reject("RANKWISE_PORT_RANGE", *text, "a range of ports such as 50000-50099");
  return PortRange{*first, *last};
}

std::vector<std::string> socket_interfaces() {
  std::vector<std::string> names;
  std::istringstream list(setting("GLOO_SOCKET_IFNAME").value_or(""));
  for (std::string name; std::getline(list, name, ',');) {
    if (!trim(name).empty()) names.emplace_back(trim(name));
  }
  return names;
}

bool torchrun_holds_port() {
  return fold(setting("TORCHELASTIC_USE_AGENT_STORE").value_or("")) == "true";
}

std::optional<LauncherStore> launcher_store() {
  const auto text = setting("RANKWISE_STORE");
  if (!text) return std::nullopt;
  LauncherStore store;
  if (!(std::istringstream(*text) >> store.host >> store.master_port >> store.port)) {
    reject("RANKWISE_STORE", *text, "what `rankwise run` sets");
  }
  return store;
}

Defaults::Defaults(const std::vector<std::string>& settings) {
  struct Copy {
    std::vector<std::string> settings;
    std::vector<char*> table{};
  };
  static auto* const copies = new std::deque<Copy>();
  auto& [kept, table] = copies->emplace_back(Copy{settings});
  for (char** each = environ; each != nullptr && *each != nullptr; ++each) table.push_back(*each);
  for (std::string& each : kept) {
    const std::string name = each.substr(0, each.find('='));
    if (std::getenv(name.c_str()) != nullptr) continue;
    added_.push_back(name);
    table.push_back(each.data());
  }
  table.push_back(nullptr);
  environ = table.data();
}

Defaults::~Defaults() {
  for (const std::string& name : added_) unsetenv(name.c_str());
}

}  // namespace rankwise::env
