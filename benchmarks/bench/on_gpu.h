#pragma once

// Two Libraries for sweep.h on GPU buffers: rankwise, and NCCL called directly.

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "backends/nccl/library.h"
#include "backends/nccl/reductions.h"
#include "data.h"
#include "gpu/device.h"
#include "on_rankwise.h"

namespace bench {

/// A stream and two buffers on the group's GPU, which is current while this exists.
class GpuBuffers {
 public:
  GpuBuffers(const rankwise::Group& group, std::size_t bytes)
      : device(rankwise::gpu::device(group.device().value())),
        scope_(device),
        stream_(device.make_stream()),
        pinned_(device.pin(bytes)),
        input(device.allocate(bytes + 1, stream())),
        output(device.allocate(bytes + 1, stream())) {}

  void* stream() const { return stream_.get(); }
  void synchronize() const { device.synchronize(stream()); }

  void upload(void* to, const void* from, std::size_t bytes) const {
    std::memcpy(pinned_.get(), from, bytes);
    device.copy(to, pinned_.get(), bytes, stream());
    synchronize();
  }

  void download(void* to, const void* from, std::size_t bytes) const {
    device.copy(pinned_.get(), from, bytes, stream());
    synchronize();
    std::memcpy(to, pinned_.get(), bytes);
  }

  rankwise::gpu::Device& device;

 private:
  rankwise::gpu::Device::Scope scope_;
  rankwise::gpu::Owned stream_;
  rankwise::gpu::Owned pinned_;

 public:
  void* const input;
  void* const output;
};

class RankwiseOnGpu : public Rankwise {
 public:
  RankwiseOnGpu(const rankwise::Group& group, const GpuBuffers& on_device)
      : Rankwise(group), on_device_(on_device) {
    place_ = {on_device.device.index(), on_device.stream()};
  }

  const void* input() const { return on_device_.input; }
  void* output() const { return on_device_.output; }

  /// A timed batch lies between these two.
  void barrier() {
    Rankwise::barrier();
    batch_start_ = Clock::now();
  }
  void synchronize() {
    if (const auto start = std::exchange(batch_start_, std::nullopt)) {
      host_times_.emplace_back(Clock::now() - *start);
    }
    on_device_.synchronize();
  }

  /// The seconds in which the slowest rank's host enqueued a batch, in the median of the batches
  /// since the last call.
  double take_host_time() {
    std::vector<rankwise::Seconds> times = std::exchange(host_times_, {});
    std::ranges::sort(times);
    return max(times[times.size() / 2].count());
  }

  void upload(const Cell& cell, const Buffers& buffers) const {
    on_device_.upload(on_device_.input, buffers.input(), cell.input_count() * cell.type.size);
    on_device_.upload(on_device_.output, buffers.output(), cell.output_count() * cell.type.size);
  }
  void download(const Cell& cell, const Buffers& buffers) const {
    on_device_.download(buffers.output(), on_device_.output, cell.output_count() * cell.type.size);
  }

  void send_recv(const void* in, void* out, std::size_t count, int to, int from) const {
    const std::array ops = {rankwise::Op::send(view(in, count), to),
                            rankwise::Op::recv(view(out, count), from)};
    group_.batch_p2p(ops).back().wait();
  }

 protected:
  const GpuBuffers& on_device_;

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Clock::time_point> batch_start_;
  std::vector<rankwise::Seconds> host_times_;
};

/// It keeps rankwise for the bookkeeping between batches, and replaces every measured call.
class PlainNccl : public RankwiseOnGpu {
 public:
  PlainNccl(const rankwise::Group& group, const GpuBuffers& on_device, bool blocking)
      : RankwiseOnGpu(group, on_device) {
    ncclUniqueId id{};
    if (rank() == 0) nccl_.check(nccl_.ncclGetUniqueId(&id));
    group.broadcast({&id, 1});
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking ? 1 : 0;
    finish(nccl_.ncclCommInitRankConfig(&comm_, size(), id, rank(), &config));
  }

  /// Collective.
  void close() const {
    finish(nccl_.ncclCommFinalize(comm_));
    nccl_.check(nccl_.ncclCommDestroy(comm_));
  }

  std::string description() const { return nccl_.describe(); }

  void select(const Cell& cell) {
    Rankwise::select(cell);
    const auto reduction = rankwise::backends::nccl::translate({type_, op_});
    if (reduction) reduction_ = *reduction;
  }

  void all_reduce(void* data, std::size_t count) const { all_reduce(data, data, count); }
  void all_reduce(const void* in, void* out, std::size_t count) const {
    finish(nccl_.ncclAllReduce(in, out, count, reduction_.type, reduction_.op, comm_, stream_));
  }
  void reduce(const void* in, void* out, std::size_t count, int root) const {
    finish(nccl_.ncclReduce(in, out, count, reduction_.type, reduction_.op, root, comm_, stream_));
  }
  void reduce_scatter(const void* in, void* out, std::size_t count) const {
    finish(nccl_.ncclReduceScatter(in, out, count, reduction_.type, reduction_.op, comm_, stream_));
  }
  void broadcast(void* data, std::size_t count, int root) const {
    finish(nccl_.ncclBroadcast(data, data, bytes(count), ncclUint8, root, comm_, stream_));
  }
  void all_gather(const void* in, void* out, std::size_t count) const {
    finish(nccl_.ncclAllGather(in, out, bytes(count), ncclUint8, comm_, stream_));
  }
  void send(const void* in, std::size_t count, int to) const {
    finish(nccl_.ncclSend(in, bytes(count), ncclUint8, to, comm_, stream_));
  }
  void recv(void* out, std::size_t count, int from) const {
    finish(nccl_.ncclRecv(out, bytes(count), ncclUint8, from, comm_, stream_));
  }

  void send_recv(const void* in, void* out, std::size_t count, int to, int from) const {
    nccl_.ncclGroupStart();
    send(in, count, to);
    recv(out, count, from);
    finish(nccl_.ncclGroupEnd());
  }
  void all_to_all(const void* in, void* out, std::size_t count) const {
    with_each([&](int peer) {
      send(part(in, peer, count), count, peer);
      recv(part(out, peer, count), count, peer);
    });
  }
  void gather(const void* in, void* out, std::size_t count, int root) const {
    with_each([&](int peer) {
      if (peer == root) send(in, count, root);
      if (rank() == root) recv(part(out, peer, count), count, peer);
    });
  }
  void scatter(const void* in, void* out, std::size_t count, int root) const {
    with_each([&](int peer) {
      if (rank() == root) send(part(in, peer, count), count, peer);
      if (peer == root) recv(out, count, root);
    });
  }

 private:
  std::size_t bytes(std::size_t count) const { return count * type_.size(); }
  std::byte* part(const void* whole, int peer, std::size_t count) const {
    return static_cast<std::byte*>(const_cast<void*>(whole)) + peer * bytes(count);
  }

  void finish(ncclResult_t result) const {
    while (!nccl_.check(result)) nccl_.check(nccl_.ncclCommGetAsyncError(comm_, &result));
  }

  template <class Exchange>
  void with_each(Exchange exchange) const {
    nccl_.ncclGroupStart();
    for (int peer = 0; peer < ranks_; ++peer) exchange(peer);
    finish(nccl_.ncclGroupEnd());
  }

  const rankwise::backends::nccl::Library& nccl_ = rankwise::backends::nccl::Library::get({});
  cudaStream_t stream_ = static_cast<cudaStream_t>(on_device_.stream());
  ncclComm_t comm_ = nullptr;
  rankwise::backends::nccl::Reduction reduction_{};
};

}  // namespace bench
