// Turns a group's calls into NCCL's.

#include "backends/nccl/backend.h"

#include <fmt/format.h>

#include <set>
#include <tuple>
#include <vector>

#include "backends/nccl/communicator.h"
#include "backends/nccl/reductions.h"
#include "base/environment.h"
#include "gpu/device.h"

namespace rankwise::backends::nccl {
namespace {

using enum OpKind;

constexpr std::size_t kMaxRemembered = 4096;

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

  /// NCCL lets ranks share a GPU if it takes them for different hosts.
  std::string place(std::string_view gpu_uuid) const override {
    return std::string(gpu_uuid) + env::setting("NCCL_HOSTID").value_or("");
  }

  std::string make_unique_id() override {
    ncclUniqueId id;
    nccl_.check(nccl_.ncclGetUniqueId(&id));
    return {id.internal, sizeof id.internal};
  }

  bool can_grow() const override { return nccl_.grow != nullptr; }

  std::shared_ptr<IdleCommunicator> join(const GpuJoin& how) override {
    rank_ = how.rank;
    size_ = how.size;
    sent_.assign(size_, false);
    received_.assign(size_, false);
    return communicator_.join(how);
  }

  bool is_connected(const Collective& call) const override {
    if (!is_made_of_messages(call)) return call.bytes == 0 || launched_.contains(key_of(call));
    return std::ranges::all_of(as_messages(call), [this](const GpuMessage& message) {
      return (message.sends ? sent_ : received_)[message.peer];
    });
  }

  void launch(const Collective& call, void* stream) override {
    if (is_made_of_messages(call)) return launch(as_messages(call), stream);
    if (call.bytes == 0) return;
    auto* const on = static_cast<cudaStream_t>(stream);
    communicator_.launch([&](ncclComm_t comm) {
      return call.reduces() ? reduce(call, comm, on) : move(call, comm, on);
    });
    if (launched_.size() == kMaxRemembered) launched_.clear();
    launched_.insert(key_of(call));
  }

  void launch(std::span<const GpuMessage> messages, void* stream) override {
    if (messages.empty()) return;
    auto* const on = static_cast<cudaStream_t>(stream);
    communicator_.launch([&](ncclComm_t comm) {
      nccl_.check(nccl_.ncclGroupStart());
      // An NCCL group belongs to the thread, so it must be ended whatever happens.
      ncclResult_t refused = ncclSuccess;
      for (const auto& [sends, peer, data, bytes] : messages) {
        const ncclResult_t result =
            sends ? nccl_.ncclSend(data, bytes, ncclUint8, peer, comm, on)
                  : nccl_.ncclRecv(const_cast<void*>(data), bytes, ncclUint8, peer, comm, on);
        if (result != ncclSuccess && result != ncclInProgress) refused = result;
        (sends ? sent_ : received_)[peer] = true;
      }
      const ncclResult_t ended = nccl_.ncclGroupEnd();
      return refused != ncclSuccess ? refused : ended;
    });
  }

  void check() override { communicator_.check(); }
  void end(bool orderly) noexcept override { communicator_.end(orderly); }

 private:
  /// NCCL chooses an algorithm by these, and connects each algorithm when it is first chosen.
  using Key = std::tuple<std::size_t, OpKind, DType::Code, ReduceOp>;

  static Key key_of(const Collective& call) {
    return {call.bytes, call.kind, call.arithmetic.dtype.code(), call.arithmetic.op};
  }

  static bool is_made_of_messages(const Collective& call) {
    return call.sends != nullptr || call.kind == Gather || call.kind == Scatter ||
           call.kind == AllToAll;
  }

  ncclResult_t reduce(const Collective& call, ncclComm_t comm, cudaStream_t on) const {
    const auto [type, type_bytes, op] = translate(call.arithmetic).value();
    const std::size_t count = call.bytes / type_bytes;
    if (call.kind == Reduce) {
      return nccl_.ncclReduce(call.input, call.output, count, type, op, call.root, comm, on);
    }
    const auto function = call.kind == AllReduce ? nccl_.ncclAllReduce : nccl_.ncclReduceScatter;
    return function(call.input, call.output, count, type, op, comm, on);
  }

  ncclResult_t move(const Collective& call, ncclComm_t comm, cudaStream_t on) const {
    if (call.kind == AllGather) {
      return nccl_.ncclAllGather(call.input, call.output, call.bytes, ncclUint8, comm, on);
    }
    const std::byte* const input = rank_ == call.root ? call.input : call.output;
    return nccl_.ncclBroadcast(input, call.output, call.bytes, ncclUint8, call.root, comm, on);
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
  Communicator communicator_{nccl_};
  std::set<Key> launched_;
  std::vector<bool> sent_;  ///< These two say which peers have had a message in that direction.
  std::vector<bool> received_;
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
