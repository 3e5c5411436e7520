// One NCCL communicator. It is non-blocking, because only then can it be aborted safely.

#include "backends/nccl/backend.h"

#include <fmt/core.h>

#include <mutex>
#include <utility>
#include <vector>

#include "backends/nccl/library.h"
#include "backends/nccl/reductions.h"
#include "base/deadline.h"
#include "gpu/device.h"

namespace rankwise::backends::nccl {
namespace {

using enum OpKind;

/// Finalizing may wait for the host's other ranks, which need not close when this one does.
constexpr Seconds kFinalizeTime{2};

class Nccl final : public GpuBackend {
 public:
  explicit Nccl(const Library& nccl) : nccl_(nccl) {}

  void require(OpKind kind, const Arithmetic& arithmetic) const override {
    if (translate(arithmetic)) return;
    throw DTypeError(fmt::format(
        "{}: NCCL has no {} of {}; convert the array, or use the backend tcp, which reduces GPU "
        "buffers on the CPU",
        to_string(kind), to_string(arithmetic.op), arithmetic.dtype.name()));
  }

  std::string make_unique_id() override {
    ncclUniqueId id;
    nccl_.check(nccl_.ncclGetUniqueId(&id));
    return {id.internal, sizeof id.internal};
  }

  void join(int rank, int size, std::string_view unique_id) override {
    rank_ = rank;
    size_ = size;
    ncclUniqueId id{};
    unique_id.copy(id.internal, sizeof id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const auto lock = use();
    nccl_.check(nccl_.ncclCommInitRankConfig(&comm_, size, id, rank, &config));
  }

  void launch(const Collective& call, void* stream) override {
    if (call.sends != nullptr || call.kind == Gather || call.kind == Scatter ||
        call.kind == AllToAll) {
      return launch(as_messages(call), stream);
    }
    if (call.bytes == 0) return;
    const auto lock = use();
    auto* const on = static_cast<cudaStream_t>(stream);
    nccl_.check(call.reduces() ? reduce(call, on) : move(call, on));
  }

  void launch(std::span<const GpuMessage> messages, void* stream) override {
    if (messages.empty()) return;
    auto* const on = static_cast<cudaStream_t>(stream);
    const auto lock = use();
    nccl_.check(nccl_.ncclGroupStart());
    // An NCCL group belongs to the thread, so it must be ended whatever happens.
    ncclResult_t refused = ncclSuccess;
    for (const auto& [sends, peer, data, bytes] : messages) {
      const ncclResult_t result =
          sends ? nccl_.ncclSend(data, bytes, ncclUint8, peer, comm_, on)
                : nccl_.ncclRecv(const_cast<void*>(data), bytes, ncclUint8, peer, comm_, on);
      if (result != ncclSuccess && result != ncclInProgress) refused = result;
    }
    const ncclResult_t ended = nccl_.ncclGroupEnd();
    nccl_.check(refused);
    nccl_.check(ended);
  }

  bool idle() override {
    const auto lock = use();
    return comm_ == nullptr || nccl_.check(state_of(comm_));
  }

  void end(bool orderly) noexcept override {
    std::unique_lock lock(mutex_);
    ended_ = true;
    ncclComm* const comm = std::exchange(comm_, nullptr);
    lock.unlock();
    if (comm == nullptr) return;
    if (orderly && finalize(comm)) {
      nccl_.ncclCommDestroy(comm);
    } else {
      nccl_.ncclCommAbort(comm);
    }
  }

 private:
  /// NCCL lets one thread at a time use a communicator, even to ask for its state.
  std::unique_lock<std::mutex> use() {
    std::unique_lock lock(mutex_);
    if (ended_) throw Error("the NCCL communicator has ended");
    return lock;
  }

  ncclResult_t state_of(ncclComm_t comm) const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = nccl_.ncclCommGetAsyncError(comm, &state);
    return asked == ncclSuccess ? state : asked;
  }

  bool finalize(ncclComm_t comm) const {
    ncclResult_t state = nccl_.ncclCommFinalize(comm);
    const NoInterruptScope uninterrupted;
    poll_until(Deadline(kFinalizeTime), [&] {
      if (state == ncclInProgress) state = state_of(comm);
      return state != ncclInProgress;
    });
    return state == ncclSuccess;
  }

  ncclResult_t reduce(const Collective& call, cudaStream_t on) const {
    const auto [type, type_bytes, op] = translate(call.arithmetic).value();
    const std::size_t count = call.bytes / type_bytes;
    if (call.kind == Reduce) {
      return nccl_.ncclReduce(call.input, call.output, count, type, op, call.root, comm_, on);
    }
    const auto function = call.kind == AllReduce ? nccl_.ncclAllReduce : nccl_.ncclReduceScatter;
    return function(call.input, call.output, count, type, op, comm_, on);
  }

  ncclResult_t move(const Collective& call, cudaStream_t on) const {
    if (call.kind == AllGather) {
      return nccl_.ncclAllGather(call.input, call.output, call.bytes, ncclUint8, comm_, on);
    }
    const std::byte* const input = rank_ == call.root ? call.input : call.output;
    return nccl_.ncclBroadcast(input, call.output, call.bytes, ncclUint8, call.root, comm_, on);
  }

  /// NCCL's own gather, scatter and all-to-all are the same, and need version 2.28.
  std::vector<GpuMessage> as_messages(const Collective& call) const {
    std::vector<GpuMessage> messages;
    for (int peer = 0; peer < size_; ++peer) {
      const ConstBytes out = call.passes(rank_, peer) ? call.to(peer) : ConstBytes{};
      const ConstBytes in = call.passes(peer, rank_) ? call.from(peer) : Bytes{};
      if (peer == rank_ && out.data() == in.data()) continue;
      if (!out.empty()) messages.push_back({true, peer, out.data(), out.size()});
      if (!in.empty()) messages.push_back({false, peer, in.data(), in.size()});
    }
    return messages;
  }

  const Library& nccl_;
  int rank_ = 0;
  int size_ = 0;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<GpuBackend> make_backend(const std::string& path) {
  const Library& nccl = Library::get(path);
  try {
    gpu::count_devices();
  } catch (const Error& error) {
    throw Error(fmt::format("{} is here, but {}", nccl.describe(), error.what()));
  }
  return std::make_unique<Nccl>(nccl);
}

std::string describe(const std::string& path) {
  make_backend(path);
  return Library::get(path).describe();
}

}  // namespace rankwise::backends::nccl
