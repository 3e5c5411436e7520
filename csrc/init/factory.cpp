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
#include "bootstrap/newcomer.h"
#include "gpu/device.h"
#include "group/await_members.h"
#include "group/group_impl.h"
#include "group/grow.h"
#include "init/modules.h"
#include "net/address.h"
#include "rankwise/detail/independent_group.h"
#include "transports/tcp/tcp.h"

namespace rankwise {
namespace {

class Factory final : public group::JobContext {
 public:
  /// `larger` is the job that has all the ranks of an independent group, if there is one.
  Factory(const bootstrap::Settings& settings, bootstrap::JobConnection connection,
          std::string id = "world", std::shared_ptr<Factory> larger = nullptr)
      : backend_(settings.backend),
        gpu_(settings.gpu),
        nccl_library_(settings.nccl_library),
        connection_(std::move(connection)),
        world_(group::Identity::of(std::move(id), connection_.coordinator->job_info().view,
                                   settings.global_rank(settings.rank))),
        larger_(std::move(larger)) {
    if (backend_ != "auto" && backend_ != "nccl") gpu_route = ThroughHost;
    if (settings.cpu_only) gpu_route = NoGpu;
    if (backend_ == "nccl") gpu_backend = backend_;
    encrypts_arrays = settings.encrypt;
    timeout = settings.timeout;
    master_addr = connection_.master.host;
    master_port = connection_.master.port;
    joined = settings.join;
    if (connection_.coordinator->is_alone() && settings.has_standby && settings.master_addr &&
        settings.master_port.value_or(0) != 0) {
      unopened_ = settings;
      if (const auto proved = settings.store ? settings.store->secret() : std::nullopt) {
        unopened_->token = proved;
      }
      unopened_->store = nullptr;
    }
    if (!larger_) return;
    world_coordinator = larger_->coordinator();
    recent_failure = larger_->recent_failure;
    wait_mode_ = larger_->wait_mode_.load();
    connection_.discovery_fd = {};  // `rankwise status` finds the group through the larger job.
  }

  const group::Identity& world() const { return world_; }

  coordinator::ClientPtr coordinator() const override {
    const std::lock_guard lock(mutex_);
    return connection_.coordinator;
  }

  std::string address() const override {
    const auto client = coordinator();
    if (!client) throw AbortedError("the group is closed");
    const std::string address = client->own_address();
    const auto names = env::socket_interfaces();
    return names.empty() ? address : net::interface_address(names, address);
  }

  bool newcomers_wait() override {
    std::unique_lock lock(mutex_);
    if (!unopened_) return connection_.coordinator && connection_.coordinator->newcomers_wait();
    const bootstrap::Settings settings = *std::exchange(unopened_, std::nullopt);
    lock.unlock();
    bootstrap::JobConnection connection = bootstrap::host_job_alone(settings);
    lock.lock();
    if (connection_.coordinator) std::swap(connection_, connection);
    lock.unlock();
    return false;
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
      using backends::network::NetworkBackend;
      using backends::network::Options;
      return std::make_unique<NetworkBackend>(part, Options{network(), transport, event_count});
    };
    std::unique_ptr<backends::Backend> backend =
        network_alone ? make_network(setup, nullptr)
                      : backends::hierarchical::make_backend(
                            setup, hosts,
                            {[this](const auto& part) { return make_shm(part); }, make_network});
    if (backend->wait_mode() == WaitMode::Sleep) transport()->stop_polling();
    // No rank goes on, or leaves, while another may still fail to connect.
    setup.barrier("connected");
    return backend;
  }

  std::unique_ptr<backends::GpuBackend> make_gpu_backend() override {
    return backends::nccl::make_backend(nccl_library_);
  }

  int gpu_index() override {
    if (gpu_) return *gpu_;
    if (larger_) return larger_->gpu_index();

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
    auto backend = backends::shm::make_backend(setup, wait_mode_);
    if (backend->wait_mode() != WaitMode::Spin) wait_mode_ = backend->wait_mode();
    return backend;
  }

  std::shared_ptr<transports::Transport> transport() {
    const std::string host = address();
    // With the larger job's transport, a rank needs one port however many groups it is in.
    const bool shares = larger_ && larger_->network() == network() && larger_->coordinator();
    const auto shared = shares ? larger_->transport() : nullptr;
    const std::lock_guard lock(mutex_);
    if (!connection_.coordinator)
      throw AbortedError("the group was closed while it was being split");
    // A job that began on one host, or with one rank, may have a new address or secret by now.
    const std::string made_for = host + connection_.coordinator->secret();
    if (std::exchange(transport_made_for_, made_for) == made_for && transport_) return transport_;
    if (shared) return transport_ = shared;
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
  std::string transport_made_for_;
  std::optional<bootstrap::Settings> unopened_;  ///< Those of a job of one rank, until it opens.
  group::Identity world_;
  std::shared_ptr<Factory> larger_;
  int open_groups_ = 0;
  bool failed_ = false;
  std::atomic<WaitMode> wait_mode_{WaitMode::Spin};
};

std::shared_ptr<group::GroupImpl> make_first_group(const std::shared_ptr<Factory>& factory) {
  auto first = group::GroupImpl::create(factory, factory->world());
  // A part of a larger job is neither shrunk nor grown, and is rarely split.
  first->connect({.keeps_origin = factory->world_coordinator.expired()});
  return first;
}

std::shared_ptr<group::GroupImpl> join_job(const bootstrap::Settings& settings) {
  const Deadline deadline(settings.timeout);
  for (;;) {
    coordinator::Admittance admittance;
    bootstrap::JobConnection connection = join_running_job(settings, deadline, admittance);
    bootstrap::Settings admitted = settings;
    admitted.backend = admittance.backend;
    admitted.rank = admittance.rank;
    const auto factory = std::make_shared<Factory>(admitted, std::move(connection));
    if (auto larger = group::enter(factory, admittance)) return larger;
  }
}

std::shared_ptr<group::GroupImpl> make_world(const GroupOptions& options) {
  log::configure();
  const auto settings = bootstrap::Settings::resolve(options);
  if (settings.join) return join_job(settings);
  return make_first_group(std::make_shared<Factory>(settings, bootstrap::rendezvous(settings)));
}

/// Ranks that are part of a larger job already have a secret and know how to reach each other.
void meet_as_part_of(group::GroupImpl& world, const std::string& id,
                     bootstrap::Settings& settings) {
  settings.check = group::await_members(world, id, settings.global_ranks, settings.timeout);
  const auto host_of = [&](int global) {
    return world.identity().hosts[world.context.client.rank_of(global).value_or(0)];
  };
  const bool one_host = std::ranges::all_of(settings.global_ranks, [&](int each) {
    return host_of(each) == host_of(settings.global_ranks.front());
  });
  settings.master_addr = one_host ? "127.0.0.1" : world.job->address();
  const auto coordinator = world.job->coordinator();
  if (!coordinator) throw AbortedError("the world was closed while a group was being made of it");
  settings.token = net::sign(coordinator->secret(), "independent groups");
}

}  // namespace

Group::Group(const GroupOptions& options) : Group(make_world(options)) {}

void detail::finish_independent_groups() { bootstrap::finish_lingering(); }

Group detail::IndependentGroup::form(const GroupOptions& options) const {
  log::configure();
  auto settings = bootstrap::Settings::resolve(options);
  if ((world || !global_ranks.empty()) && std::ssize(global_ranks) != settings.world_size) {
    throw std::invalid_argument(fmt::format("a group of {} ranks is given {} global ranks",
                                            settings.world_size, global_ranks.size()));
  }
  settings.independent = true;
  settings.global_ranks = global_ranks;
  settings.across_launches = across_launches;
  settings.name = id;
  settings.has_standby = !world && !across_launches;
  if (settings.join) return Group(join_job(settings));
  // Here the address is that of the job's first host, and says nothing of where this rank listens.
  if (settings.world_size > 1) settings.master_addr.reset();
  std::shared_ptr<Factory> larger;
  if (world) {
    meet_as_part_of(*world->impl_, id, settings);
    larger = std::static_pointer_cast<Factory>(world->impl_->job);
  } else if (across_launches && !settings.token && settings.world_size > 1) {
    settings.token = net::find_users_secret();
  }
  return Group(make_first_group(
      std::make_shared<Factory>(settings, bootstrap::rendezvous(settings), id, larger)));
}

}  // namespace rankwise
