// Puts a group together. No other file chooses a concrete backend.

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "backends/hierarchical/hierarchical.h"
#include "backends/nccl/backend.h"
#include "backends/network/network.h"
#include "backends/shm/shm.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/text.h"
#include "bootstrap/rendezvous.h"
#include "gpu/device.h"
#include "group/group_impl.h"
#include "init/modules.h"
#include "net/address.h"
#include "transports/tcp/tcp.h"

namespace rankwise {
namespace {

class Factory final : public group::JobContext {
 public:
  Factory(const bootstrap::Settings& settings, bootstrap::JobConnection connection)
      : backend_(settings.backend),
        gpu_(settings.gpu),
        nccl_library_(settings.nccl_library),
        connection_(std::move(connection)),
        world_(
            group::Identity::of("world", connection_.coordinator->job_info().view, settings.rank)) {
    if (backend_ != "auto" && backend_ != "nccl") gpu_route = ThroughHost;
    if (settings.cpu_only) gpu_route = NoGpu;
    if (backend_ == "nccl") gpu_backend = backend_;
    encrypts_arrays = settings.encrypt;
    timeout = settings.timeout;
    master_addr = connection_.master.host;
    master_port = connection_.master.port;
  }

  const group::Identity& world() const { return world_; }

  coordinator::ClientPtr coordinator() const override {
    const std::lock_guard lock(mutex_);
    return connection_.coordinator;
  }

  std::string address() const override {
    const auto joined = coordinator();
    if (!joined) throw AbortedError("the group is closed");
    const std::string address = joined->own_address();
    const auto names = env::socket_interfaces();
    return names.empty() ? address : net::interface_address(names, address);
  }

  coordinator::ClientPtr add_group() override {
    const std::lock_guard lock(mutex_);
    if (!connection_.coordinator)
      throw AbortedError("the group was closed while it was being split");
    ++open_groups_;
    return connection_.coordinator;
  }

  std::unique_ptr<backends::Backend> make_backend(const group::Identity& group,
                                                  const backends::Setup& setup) override {
    const std::vector<int>& hosts = group.hosts;
    const bool one_host = std::ranges::count(hosts, hosts.front()) == group.size();
    if (backend_ == "shm") require_one_host(group);
    const bool network_alone = backend_ == network();
    if (!network_alone && one_host) return make_shm(setup);

    const auto make_network = [this, transport = transport()](const backends::Setup& part,
                                                              EventCount* event_count) {
      return backends::network::make_backend(part, {network(), transport, event_count});
    };
    auto backend = network_alone
                       ? make_network(setup, nullptr)
                       : backends::hierarchical::make_backend(
                             setup, hosts,
                             {[this](const auto& part) { return make_shm(part); }, make_network});
    // No rank goes on, or leaves, while another may still fail to connect.
    setup.barrier("connected");
    return backend;
  }

  std::unique_ptr<backends::GpuBackend> make_gpu_backend() override {
    return backends::nccl::make_backend(nccl_library_);
  }

  int gpu_index() override {
    if (gpu_) return *gpu_;

    // A launcher may show each rank only its own GPU.
    const auto given = bootstrap::given_local_rank(world_.rank, world_.size());
    return given.value_or(world_.local_rank()) % gpu::count_devices();
  }

  void remove_group(bool failed) override {
    std::unique_lock lock(mutex_);
    failed_ |= failed;
    if (--open_groups_ > 0) return;
    bootstrap::JobConnection connection = std::move(connection_);
    const auto transport = std::move(transport_);
    lock.unlock();
    // After a failure the store stays up only briefly, since the other ranks have been told and may
    // be stuck.
    connection.leave(failed_ ? Seconds{1} : store::kLinger);
  }

 private:
  std::string network() const {
    return backend_.ends_with("ucx") ? "ucx" : backend_.ends_with("gloo") ? "gloo" : "tcp";
  }

  std::unique_ptr<backends::Backend> make_shm(const backends::Setup& setup) {
    auto backend = backends::shm::make_backend(setup, oversubscribed_);
    if (backend->oversubscribed()) oversubscribed_ = true;
    return backend;
  }

  std::shared_ptr<transports::Transport> transport() {
    const std::string host = address();
    const std::lock_guard lock(mutex_);
    if (!connection_.coordinator)
      throw AbortedError("the group was closed while it was being split");
    if (transport_) return transport_;
    if (network() != "tcp") return transport_ = init::start_transport(network(), host);
    return transport_ = transports::tcp::make_transport(
               {host, net::sign(connection_.coordinator->secret(), "tcp"), encrypts_arrays,
                env::heartbeat_timeout()});
  }

  static void require_one_host(const group::Identity& group) {
    std::vector<int> elsewhere;
    for (int rank = 0; rank < group.size(); ++rank) {
      if (group.hosts[rank] != group.hosts.front()) elsewhere.push_back(group.global_ranks[rank]);
    }
    if (elsewhere.empty()) return;
    throw RendezvousError(
        fmt::format(
            "{} cannot share memory with rank {}, and the shm backend needs all ranks on "
            "one host, with the same network namespace and RANKWISE_HOST_ID. Use the backend auto.",
            format_ranks(elsewhere), group.global_ranks.front()),
        elsewhere);
  }

  mutable std::mutex mutex_;
  std::string backend_;
  std::optional<int> gpu_;
  std::string nccl_library_;
  bootstrap::JobConnection connection_;
  std::shared_ptr<transports::Transport> transport_;
  group::Identity world_;
  int open_groups_ = 0;
  bool failed_ = false;
  std::atomic<bool> oversubscribed_{false};
};

std::shared_ptr<group::GroupImpl> make_world(const GroupOptions& options) {
  log::configure();
  const auto settings = bootstrap::Settings::resolve(options);
  const auto factory = std::make_shared<Factory>(settings, bootstrap::rendezvous(settings));
  auto world = group::GroupImpl::create(factory, factory->world());
  world->connect();
  return world;
}

}  // namespace

Group::Group(const GroupOptions& options) : Group(make_world(options)) {}

}  // namespace rankwise
