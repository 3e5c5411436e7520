#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rankwise/buffer.h"
#include "rankwise/op.h"
#include "rankwise/shared_array.h"
#include "rankwise/status.h"
#include "rankwise/store.h"
#include "rankwise/work.h"

namespace rankwise {

namespace group {
class GroupImpl;
}
namespace detail {
struct IndependentGroup;
}

/// What is left unset comes from the environment variable named beside it.
struct GroupOptions {
  std::string backend = "auto";              ///< RANKWISE_BACKEND replaces "auto".
  std::optional<int> rank{};                 ///< RANK
  std::optional<int> world_size{};           ///< WORLD_SIZE
  std::optional<std::string> master_addr{};  ///< MASTER_ADDR
  std::optional<int> master_port{};          ///< MASTER_PORT
  std::shared_ptr<RendezvousStore> store{};  ///< Where to meet, in place of an address and a port.
  std::optional<std::string> device{};       ///< "cuda:N", "cuda" for the local rank's, or "cpu".
  std::optional<Seconds> timeout{};          ///< RANKWISE_TIMEOUT, else 600 s. Limits each wait.
  std::optional<std::string> token{};        ///< RANKWISE_TOKEN
  std::optional<std::string> host_id{};      ///< RANKWISE_HOST_ID
  std::string nccl_library{};  ///< The NCCL to load if the process has none; else the system's.
  /// RANKWISE_JOIN. Waits to be admitted to a running job by grow(), and takes no rank or size.
  /// `master_addr` may then be any of the job's hosts, or several with commas between them.
  std::optional<bool> join{};
};

/// Processes that communicate. Copies are handles to the same group, and any thread may use one.
///
/// Every rank must make the same collective calls in the same order. Ranks given as arguments are
/// ranks in this group. Inputs and outputs may overlap. After an Error the group has failed, and
/// every later call throws that error again. Threads that make blocking collectives at the same
/// time need a group each.
///
/// On NCCL, a call returns once it is on its buffers' stream, and they must live until the stream
/// has passed it. A mismatch or a lost rank then shows in a later call, at the latest in barrier().
class RANKWISE_API Group {
 public:
  /// Meets the other ranks. With no rank or size given or set, the group has one rank.
  explicit Group(const GroupOptions& options = {});

  /// Whether both are handles to the same group.
  friend bool operator==(const Group&, const Group&) = default;

  int rank() const;
  int size() const;
  /// This process's number among the ranks of its host.
  int local_rank() const;
  const std::string& backend() const;
  /// The GPU that the group uses with NCCL, from its start or its first GPU call on.
  std::optional<int> device() const;
  /// The same on all its ranks: "world", and for subgroups names such as "world/1.0".
  const std::string& id() const;
  /// For each rank, its number in the job: its first rank, or for a newcomer the next unused one.
  const std::vector<int>& global_ranks() const;
  /// Where the job's store listens; empty and 0 for one rank that needed none.
  const std::string& master_addr() const;
  int master_port() const;
  /// This host's IP address for the job's other ranks: loopback if the store listens there.
  std::string address() const;
  /// Returns a secret that only this job's ranks can compute from the label, so it need not be
  /// sent.
  std::string derive_secret(std::string_view label) const;
  /// Whether this process came to its job as a newcomer.
  bool joined() const;
  bool closed() const;
  /// Whether this rank knows that calls would throw: after an error, an abort or close().
  bool failed() const;
  /// The limit of each wait of this rank on the group. A change also reaches waits in progress.
  Seconds timeout() const;
  void set_timeout(Seconds timeout) const;

  /// Makes a call and returns when it has finished. Returns the sender of a receive, else -1.
  int run(const Op& op) const;

  /// Starts a call and returns at once. A collective keeps its place among the blocking ones. On
  /// NCCL it runs on a stream of the group's, after what the buffers' stream has now.
  Work start(const Op& op) const;

  /// As run(), but the Work says when a GPU has finished the call too.
  Work enqueue(const Op& op) const;

  /// Takes the place of a collective that this rank cannot make. Ranks that do make it get a
  /// MismatchError with the reason, and if none does the group stays usable. The group does this
  /// itself for the arguments that it rejects.
  void refuse(std::string_view reason) const;
  /// The same for sends and receives, of which only the kinds, the peers and the tags count. The
  /// receive that a refused send was meant for fails, unless it was refused too. A message whose
  /// peer does not exist is passed over.
  void refuse(std::span<const Op> messages, std::string_view reason) const;

  /// Waits for all ranks, and for their GPUs to finish the group's earlier collectives.
  void barrier() const { run(Op::barrier()); }
  void broadcast(Buffer x, int src = 0) const { run(Op::broadcast(x, src)); }
  void all_reduce(Buffer x, ReduceOp op = ReduceOp::Sum) const { run(Op::all_reduce(x, op)); }
  void all_reduce(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum) const {
    run(Op::all_reduce(x, out, op));
  }
  /// Only `dst` is written.
  void reduce(Buffer x, int dst = 0, ReduceOp op = ReduceOp::Sum) const { reduce(x, x, dst, op); }
  void reduce(ConstBuffer x, Buffer out, int dst = 0, ReduceOp op = ReduceOp::Sum) const {
    run(Op::reduce(x, out, dst, op));
  }
  /// `out` holds size() times `x`, in rank order.
  void all_gather(ConstBuffer x, Buffer out) const { run(Op::all_gather(x, out)); }
  /// As all_gather, but only `dst` needs and gets `out`.
  void gather(ConstBuffer x, Buffer out, int dst = 0) const { run(Op::gather(x, out, dst)); }
  /// Rank r gets the r-th of size() equal parts of `x`, which only `src` needs.
  void scatter(ConstBuffer x, Buffer out, int src = 0) const { run(Op::scatter(x, out, src)); }
  /// Rank r gets the reduction of everyone's r-th part.
  void reduce_scatter(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum) const {
    run(Op::reduce_scatter(x, out, op));
  }
  /// Part p of rank r's `x` becomes part r of rank p's `out`.
  void all_to_all(ConstBuffer x, Buffer out) const { run(Op::all_to_all(x, out)); }

  /// Returns each rank's `x`. Their lengths may differ.
  template <std::ranges::contiguous_range Range>
  auto all_gather_v(const Range& x) const {
    Parts<std::vector<std::ranges::range_value_t<Range>>> received;
    run(Op::all_gather_v(x, received));
    return received.take();
  }

  /// Sends `parts[r]` to rank r, and returns what each rank sent here. Lengths may differ.
  template <std::ranges::contiguous_range Range>
  auto all_to_all_v(const std::vector<Range>& parts) const {
    const std::vector<ConstBuffer> buffers(parts.begin(), parts.end());
    Parts<std::vector<std::ranges::range_value_t<Range>>> received;
    run(Op::all_to_all_v(buffers, received));
    return received.take();
  }

  /// As all_gather_v, but only `dst` gets the result. The others get an empty vector.
  template <std::ranges::contiguous_range Range>
  auto gather_v(const Range& x, int dst = 0) const {
    Parts<std::vector<std::ranges::range_value_t<Range>>> received;
    run(Op::gather_v(x, received, dst));
    return received.take();
  }

  /// Returns this rank's entry of the `parts` of `src`, which only `src` needs. Lengths may differ.
  template <std::ranges::contiguous_range Range>
  auto scatter_v(const std::vector<Range>& parts, int src = 0) const {
    using Element = std::ranges::range_value_t<Range>;
    const std::vector<ConstBuffer> buffers(parts.begin(), parts.end());
    Parts<std::vector<Element>> received;
    run(Op::scatter_v(buffers, DType::of<Element>(), received, src));
    return std::move(received.take().front());
  }

  /// Rank r gets the reduction of the `x` of ranks 0 to r. If it is `exclusive`, that is of ranks 0
  /// to r - 1, and rank 0 gets the operator's identity, such as 0 for a sum.
  void scan(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum, bool exclusive = false) const {
    run(Op::scan(x, out, op, exclusive));
  }
  void scan(Buffer x, ReduceOp op = ReduceOp::Sum, bool exclusive = false) const {
    scan(x, x, op, exclusive);
  }

  /// Messages with the same sender, receiver and tag arrive in order. A send of up to 8 KiB
  /// returns at once, until 32 MiB of them wait for their receives at one rank. A longer send may
  /// wait for its receive.
  void send(ConstBuffer x, int dst, std::int64_t tag = 0) const { run(Op::send(x, dst, tag)); }
  /// Returns the sender. The message must have the dtype, the count and the shape of `x`.
  int recv(Buffer x, int src = kAnySource, std::int64_t tag = 0) const {
    return run(Op::recv(x, src, tag));
  }
  /// Receives a message of any length, whose elements must be of type T.
  template <class T>
  std::vector<T> recv_v(int src = kAnySource, std::int64_t tag = 0) const {
    Parts<std::vector<T>> received;
    run(Op::recv_v(DType::of<T>(), received, src, tag));
    return std::move(received.take().front());
  }
  /// Sends `x` while it receives into `out`, which may overlap it. A side without a peer is
  /// skipped. Returns the sender, or -1 if there is none.
  int sendrecv(ConstBuffer x, std::optional<int> dst, Buffer out, std::optional<int> src,
               std::int64_t tag = 0) const;
  /// The same, for a send and a receive that are described in full. Either may be null.
  int sendrecv(const Op* send, const Op* receive) const;
  /// Waits for a message that no receive has taken, and leaves it for the next one.
  Message probe(int src = kAnySource, std::int64_t tag = 0) const;
  /// As probe(), but returns at once.
  std::optional<Message> try_probe(int src = kAnySource, std::int64_t tag = 0) const;
  Work isend(ConstBuffer x, int dst, std::int64_t tag = 0) const {
    return start(Op::send(x, dst, tag));
  }
  Work irecv(Buffer x, int src = kAnySource, std::int64_t tag = 0) const {
    return start(Op::recv(x, src, tag));
  }
  /// Starts sends and receives together. If one has a bad argument, none starts.
  std::vector<Work> batch_p2p(std::span<const Op> ops) const;

  /// Collective. Returns `count` elements that the group's other ranks on this host can read. The
  /// group's large calls on them, or on a part of them, then save a copy. Counts may differ between
  /// ranks. The elements start on a page, and are not initialised.
  template <class T>
  requires std::is_trivially_copyable_v<T> SharedArray<T> empty(std::size_t count)
  const { return {empty(count, sizeof(T)), count}; }
  /// The same, for elements whose size is known only at run time.
  std::shared_ptr<std::byte> empty(std::size_t count, std::size_t element_bytes) const;

  /// An object is a string of bytes, of any length.
  std::string broadcast_object(std::string_view object, int src = 0) const;
  std::vector<std::string> all_gather_object(std::string_view object) const;
  /// Empty except on `dst`.
  std::vector<std::string> gather_object(std::string_view object, int dst = 0) const;
  /// `objects` has one entry per rank on `src`, and is ignored elsewhere.
  std::string scatter_object(const std::vector<std::string>& objects, int src = 0) const;
  void send_object(std::string_view object, int dst, std::int64_t tag = 0) const;
  std::string recv_object(int src = kAnySource, std::int64_t tag = 0) const;

  /// Collective. Ranks with equal `color` form a group, ordered by `key` and then by their rank
  /// here; the default key is that rank. A rank without a color gets no group.
  std::optional<Group> split(std::optional<std::int64_t> color,
                             std::optional<std::int64_t> key = std::nullopt) const;

  /// Collective. Returns a group of the ranks that share this one's host, in their order here.
  Group split_by_host() const;

  /// Collective, with the same list on every rank. The listed ranks form a group, in that order.
  std::optional<Group> new_group(const std::vector<int>& ranks) const;

  /// As new_group, but only the listed ranks call it, and it is not ordered with other calls.
  /// `timeout` limits the wait for them and becomes the new group's. The default is this group's.
  Group subgroup(const std::vector<int>& ranks,
                 std::optional<Seconds> timeout = std::nullopt) const;

  /// Collective among the ranks that are left. Returns a group of those, in their old order, and
  /// the same on all of them. Ranks that died, left or closed this group are not waited for. Those
  /// that have not called it within `timeout` (by default the group's) are left out and refused.
  ///
  /// This group stays failed, or fails now. Closing it does not close the new one. After a
  /// partition it works only on the side with the majority of the job's ranks.
  Group shrink(std::optional<Seconds> timeout = std::nullopt) const;

  /// Collective. Admits all the newcomers that wait, and returns a group that ranks them last. If
  /// there are none it returns this group, at the cost of a small all_reduce. A newcomer that dies,
  /// or takes longer than `timeout` (by default the group's) for a step, is left out.
  ///
  /// This group stays usable. Closing it does not close the new one.
  Group grow(std::optional<Seconds> timeout = std::nullopt) const;

  /// This rank's last 1024 collectives and 1024 messages on the group, oldest first. Any thread may
  /// ask at any time, also after a failure or close().
  std::vector<CallRecord> history() const;

  /// Writes the histories of the open groups of all ranks that are still in the job, as by
  /// to_trace(). It is not collective: the others answer whatever they are doing.
  void export_trace(const std::filesystem::path& path) const;

  /// Fails the group on every rank with AbortedError, and ends the calls in flight.
  void abort(std::string_view reason = {}) const;

  /// For a process that is about to exit: waits for the collectives and sends that it has started.
  /// It returns early if the group fails, or if the ranks that they need are waiting for this one.
  void drain() const;

  /// Leaves the group; closing the first group of a job also closes those split from it. Started
  /// collectives finish first if `drain` is set, and whatever else is in flight ends with
  /// AbortedError. Dropping the last handle closes this group alone, without draining.
  /// With `drain`, it throws the error of a GPU call that has returned, unless another call has.
  void close(bool drain = true) const;

 private:
  friend struct detail::IndependentGroup;

  explicit Group(std::shared_ptr<group::GroupImpl> impl);

  std::shared_ptr<group::GroupImpl> impl_;
};

}  // namespace rankwise
