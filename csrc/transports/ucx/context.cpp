#include "transports/ucx/context.h"

#include <cstdlib>

#include "transports/ucx/log_capture.h"

namespace rankwise::transports::ucx {
namespace {

bool is_set(const std::string& name) { return std::getenv(("UCX_" + name).c_str()) != nullptr; }

class Config {
 public:
  Config() { LogCapture::check(ucp_config_read(nullptr, nullptr, &config_)); }
  ~Config() { ucp_config_release(config_); }
  Config(const Config&) = delete;
  Config& operator=(const Config&) = delete;

  const ucp_config_t* get() const { return config_; }

  void set(const std::string& name, const std::string& value) {
    LogCapture::check(ucp_config_modify(config_, name.c_str(), value.c_str()));
  }

  void suggest(const std::string& name, const std::string& value) {
    if (!is_set(name)) set(name, value);
  }

  /// UCX 1.13 takes a transport's setting only without its prefix, and 1.22 only with it.
  void suggest_for_tcp(const std::string& name, const std::string& value) {
    if (is_set("TCP_" + name)) return;
    ucp_config_modify(config_, name.c_str(), value.c_str());
    if (!std::string_view(ucp_get_version_string()).starts_with("1.13.")) set("TCP_" + name, value);
  }

 private:
  ucp_config_t* config_ = nullptr;
};

}  // namespace

Context make_context(const Access& access) {
  Config config;
  config.set("NET_DEVICES", access.devices);
  // Shared memory is the shm backend's job. UCX's can leave segments behind, and needs ptrace.
  config.suggest("TLS", "^sm");
  config.suggest_for_tcp("AF_PRIO",
                         access.address.find(':') == std::string::npos ? "inet" : "inet6");
  // A blocking connect would hold the worker for minutes when a firewall drops packets.
  config.suggest_for_tcp("CONN_NB", "y");
  // The heartbeat timeout decides when a silent rank is lost.
  config.suggest("KEEPALIVE_INTERVAL", "inf");
  config.suggest_for_tcp("KEEPIDLE", "inf");
  // No zero-copy sends. Once a peer has died, UCX can abort on the acknowledgement of a put, or
  // complete a half-sent message twice.
  config.suggest_for_tcp("MAX_IOV", "0");
  // One of these without the other could be refused.
  if (!is_set("TCP_TX_SEG_SIZE") && !is_set("TCP_RX_SEG_SIZE")) {
    config.suggest_for_tcp("TX_SEG_SIZE", "272K");
    config.suggest_for_tcp("RX_SEG_SIZE", "272K");
  }

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h made = nullptr;
  LogCapture::check(ucp_init(&params, config.get(), &made));
  return {made, ucp_cleanup};
}

}  // namespace rankwise::transports::ucx
