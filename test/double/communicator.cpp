// Besides a function's name, double_inject takes "init", "launch" and "kernel", for an error that
// shows only later, "stalled split" and "version".

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

#include "communicator.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <random>
#include <utility>

#include "machine.h"

namespace fake {
namespace {

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

/// A variable overrides the configuration.
bool setting(const char* variable, int configured, bool by_default) {
  if (const char* text = std::getenv(variable)) return text[0] == '1';
  return configured == NCCL_CONFIG_UNDEF_INT ? by_default : configured != 0;
}

/// A non-blocking communicator does its work later, on another thread.
ncclResult_t perform(ncclComm_t comm, const std::function<ncclResult_t()>& work) {
  if (comm->blocking) return work();
  if (comm->helper.joinable()) comm->helper.join();
  comm->state = ncclInProgress;
  comm->helper = std::thread([comm, work] {
    context_stack().push_back(comm->device);
    pause_briefly();
    comm->state = work();
  });
  return ncclInProgress;
}

template <class T>
bool swap_with(ncclComm_t comm, int peer, T mine, T& theirs) {
  return comm->bootstrap.transfer({{true, peer, std::as_writable_bytes(std::span(&mine, 1))},
                                   {false, peer, std::as_writable_bytes(std::span(&theirs, 1))}});
}

ncclResult_t connect(ncclComm_t comm, const Connections& needed) {
  const auto is_new = [&](const std::string& what) { return comm->connected.insert(what).second; };
  const bool algorithm = !needed.algorithm.empty() && is_new(needed.algorithm);
  for (int peer = 0; peer < comm->size; ++peer) {
    const bool to = needed.to.contains(peer) && is_new("to " + std::to_string(peer));
    const bool from = needed.from.contains(peer) && is_new("from " + std::to_string(peer));
    if (peer == comm->rank || !(algorithm || to || from)) continue;
    // Both directions share one handshake, so the two ends must ask for matching ones.
    std::pair<bool, bool> theirs;
    if (!swap_with(comm, peer, {to, from}, theirs)) return ncclRemoteError;
    if (theirs != std::pair(from, to)) return ncclInternalError;
  }
  return ncclSuccess;
}

ncclComm_t create(std::shared_ptr<std::atomic<bool>> flag, const std::string& name, int rank,
                  int size, const ncclConfig_t& config) {
  require(config.magic == 0xcafebeef, "the configuration starts from NCCL_CONFIG_INITIALIZER");
  // They stay, so that a use after the end is found out.
  static std::mutex mutex;
  static auto* const all = new std::list<ncclComm>();
  const std::lock_guard lock(mutex);
  ncclComm& comm =
      all->emplace_back(flag ? std::move(flag) : std::make_shared<std::atomic<bool>>());
  comm.name = name;
  comm.rank = rank;
  comm.size = size;
  comm.device = current_device();
  comm.blocking = setting("NCCL_COMM_BLOCKING", config.blocking, true);
  comm.shares_with_children = setting("NCCL_COMM_SPLIT_SHARE_RESOURCES", config.splitShare, false);
  return &comm;
}

/// Its rank and its size start at 0.
ncclComm_t create_child(ncclComm_t comm, bool shares, const ncclConfig_t& config) {
  require(!*comm->aborted, "nothing is made from an aborted communicator");
  ncclComm* const child = create(shares ? comm->aborted : nullptr, comm->name, 0, 0, config);
  if (shares) child->kernel_error = comm->kernel_error;
  comm->child_aborted = child->aborted;
  return child;
}

std::string short_hash(const std::string& text, int first, int second) {
  const std::string all = text + ' ' + std::to_string(first) + ' ' + std::to_string(second);
  return '.' + std::to_string(std::hash<std::string>()(all) % 1'000'000);
}

ncclResult_t initialise(ncclComm_t comm) {
  if (const int error = injected("init")) return static_cast<ncclResult_t>(error);
  if (!comm->fabric.connect(comm->name + "f", comm->rank, comm->size) ||
      !comm->bootstrap.connect(comm->name + "b", comm->rank, comm->size) ||
      !comm->aborts.connect(comm->name + "a", comm->rank, comm->size)) {
    return ncclInternalError;
  }
  const char* const host = std::getenv("NCCL_HOSTID");
  const std::size_t place = std::hash<std::string>()(host != nullptr ? host : "") + comm->device;
  bool is_duplicate = false;
  for (int peer = 0; peer < comm->size; ++peer) {
    std::size_t theirs = 0;
    if (!swap_with(comm, peer, place, theirs)) return ncclRemoteError;
    is_duplicate |= peer != comm->rank && theirs == place;
  }
  return is_duplicate ? ncclInvalidUsage : ncclSuccess;
}

void run_kernel(ncclComm_t comm, const std::function<bool()>& kernel) {
  const auto error = static_cast<ncclResult_t>(injected("kernel"));
  // A peer's abort looks like success, with an output that is undefined.
  if (error == ncclSuccess && (kernel() || comm->aborts.has_note())) return;
  // The code of "in progress" stands for a kernel that hangs without an error.
  if (error != ncclInProgress) *comm->kernel_error = error == ncclSuccess ? ncclRemoteError : error;
  while (!*comm->aborted) pause_briefly();
}

void await_kernels_and_graphs(ncclComm_t comm) {
  if (comm->last_kernel.valid()) comm->last_kernel.wait();
  while (comm->graph_references.use_count() > 1) pause_briefly();
}

ncclResult_t end(ncclComm_t comm) {
  if (comm->helper.joinable()) comm->helper.join();
  await_kernels_and_graphs(comm);
  if (*comm->aborted) comm->aborts.leave_note();
  for (Fabric* each : {&comm->fabric, &comm->bootstrap, &comm->aborts}) each->close();
  comm->ended = true;
  return ncclSuccess;
}

}  // namespace

Use::Use(ncclComm_t comm, bool needs_idle) : comm_(comm) {
  require(++comm->callers == 1, "one thread at a time uses a communicator, also to abort it");
  require(!comm->ended, "a communicator is not used after its end");
  require(!needs_idle || comm->state != ncclInProgress, "a call in progress is polled to its end");
  std::this_thread::yield();
}

ncclResult_t launch(ncclComm_t comm, cudaStream_t handle, const Connections& needed,
                    const std::function<bool()>& kernel) {
  require(current_device() == comm->device, "the communicator's GPU is current");
  require(!comm->finalized, "nothing is launched after ncclCommFinalize");
  return perform(comm, [=] {
    if (const int error = injected("launch")) return static_cast<ncclResult_t>(error);
    if (const ncclResult_t error = connect(comm, needed)) return error;
    pass_context_lock(comm->device);
    Stream& stream = Stream::of(handle);
    if (stream.capture) {
      stream.enqueue([=, held = comm->graph_references] { run_kernel(comm, kernel); });
      return ncclSuccess;
    }
    // A communicator's kernels run one after another, whatever their streams.
    const auto finished = std::make_shared<std::promise<void>>();
    const auto earlier = std::exchange(comm->last_kernel, finished->get_future());
    stream.enqueue([=] {
      if (earlier.valid()) earlier.wait();
      run_kernel(comm, kernel);
      finished->set_value();
    });
    return ncclSuccess;
  });
}

}  // namespace fake

using fake::require;
using fake::Use;

ncclResult_t ncclGetVersion(int* version) {
  static const int chosen = fake::injected("version");
  *version = chosen != 0 ? chosen : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclInvalidUsage) return "invalid usage, such as two ranks on one GPU";
  return result == ncclRemoteError ? "a peer of the double has gone" : "an error of the double";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "nccl-double-%x-%x-", random(), random());
  return static_cast<ncclResult_t>(fake::injected(__func__));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  fake::count(__func__);
  ncclComm* const comm = *made = fake::create(nullptr, id.internal, rank, size, *config);
  return fake::perform(comm, [comm] { return fake::initialise(comm); });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made,
                           ncclConfig_t* config) {
  const Use use(comm);
  fake::count(comm->shares_with_children ? "a shared split" : __func__);
  require(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "a color is not negative");
  ncclComm* const child = fake::create_child(comm, comm->shares_with_children, *config);
  child->name += fake::short_hash("split", ++comm->children, color);
  *made = nullptr;
  const bool stalls = fake::injected("stalled split") != 0;
  return fake::perform(comm, [=] {
    while (stalls && !*comm->aborted) fake::pause_briefly();
    for (int peer = 0; peer < comm->size; ++peer) {
      std::pair<int, int> theirs;
      if (!fake::swap_with(comm, peer, {color, key}, theirs)) return ncclRemoteError;
      if (theirs.first != color) continue;
      ++child->size;
      if (std::pair(theirs.second, peer) < std::pair(key, comm->rank)) ++child->rank;
    }
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    const ncclResult_t result = fake::initialise(child);
    *made = child;
    return result;
  });
}

// Older headers do not declare the next three.
extern "C" {

[[gnu::visibility("default")]] ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded,
                                                           int count, ncclComm_t* made,
                                                           ncclConfig_t* config, int flags) {
  const Use use(comm);
  fake::count(__func__);
  const std::set<int> gone(excluded, excluded + count);
  require(count > 0 && !gone.contains(comm->rank), "a shrink excludes ranks, and not the caller");
  require(flags != 0 || !comm->last_kernel.valid(), "a plain shrink has no calls to end");
  ncclComm* const child = fake::create_child(comm, false, *config);
  for (const int rank : gone) child->name = comm->name + fake::short_hash(child->name, rank, 0);
  child->size = comm->size - count;
  child->rank =
      comm->rank - static_cast<int>(std::distance(gone.begin(), gone.lower_bound(comm->rank)));
  *made = nullptr;
  return fake::perform(comm, [=] {
    const ncclResult_t result = fake::initialise(child);
    *made = child;
    return result;
  });
}

[[gnu::visibility("default")]] ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id) {
  const Use use(comm);
  require(!std::exchange(comm->has_grow_id, true), "an id is used before the next is made");
  *id = {};
  (comm->name + fake::short_hash("grow", comm->children + 1, 0)).copy(id->internal, sizeof *id - 1);
  return ncclSuccess;
}

[[gnu::visibility("default")]] ncclResult_t ncclCommGrow(ncclComm_t comm, int size,
                                                         const ncclUniqueId* id, int rank,
                                                         ncclComm_t* made, ncclConfig_t* config) {
  fake::count(__func__);
  std::string name = id != nullptr ? id->internal : "";
  require(comm != nullptr ? rank == -1 && size > comm->size : rank >= 0 && id != nullptr,
          "only a new rank gives its rank, with the id");
  if (comm != nullptr) {
    const Use use(comm);
    require(!*comm->aborted, "an aborted communicator does not grow");
    require((id != nullptr) == std::exchange(comm->has_grow_id, false), "the id's maker passes it");
    name = comm->name + fake::short_hash("grow", ++comm->children, 0);
    rank = comm->rank;
  }
  ncclComm* const larger = *made = fake::create(nullptr, name, rank, size, *config);
  return fake::perform(larger, [larger] { return fake::initialise(larger); });
}
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Use use(comm, false);
  *state = *comm->kernel_error != ncclSuccess ? *comm->kernel_error : comm->state;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Use use(comm);
  comm->finalized = true;
  return fake::perform(comm, [comm] {
    fake::await_kernels_and_graphs(comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Use use(comm);
  require(comm->blocking || comm->finalized, "a non-blocking communicator is finalized first");
  return fake::end(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Use use(comm, false);
  *comm->aborted = true;
  if (comm->child_aborted && comm->state == ncclInProgress) *comm->child_aborted = true;
  return fake::end(comm);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
