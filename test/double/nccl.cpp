// The calls of NCCL that move data, holding their callers to the documented rules.

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

#include <algorithm>
#include <optional>
#include <type_traits>
#include <utility>

#include "communicator.h"
#include "machine.h"

using fake::require;
using fake::Use;

namespace {

using Bytes = std::vector<std::byte>;
using Move = fake::Fabric::Move;

template <class Action>
auto with_type(ncclDataType_t type, Action action) {
  switch (type) {
    case ncclInt8:
      return action(std::int8_t{});
    case ncclUint8:
      return action(std::uint8_t{});
    case ncclInt32:
      return action(std::int32_t{});
    case ncclUint32:
      return action(std::uint32_t{});
    case ncclInt64:
      return action(std::int64_t{});
    case ncclUint64:
      return action(std::uint64_t{});
    case ncclFloat16:
      return action(__half{});
    case ncclBfloat16:
      return action(__nv_bfloat16{});
    case ncclFloat32:
      return action(float{});
    default:
      require(type == ncclFloat64, "the type exists");
      return action(double{});
  }
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto value) { return sizeof value; });
}

template <class T>
T combine(T a, T b, ncclRedOp_t op) {
  if (op == ncclMin || op == ncclMax) return (a < b) == (op == ncclMin) ? a : b;
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  return op == ncclProd ? Wide(a) * Wide(b) : Wide(a) + Wide(b);
}

void reduce(const Bytes& parts, std::span<std::byte> out, ncclDataType_t type, ncclRedOp_t op) {
  const std::size_t ranks = parts.size() / out.size();
  with_type(type, [&]<class T>(T) {
    using Sum = std::conditional_t<std::is_class_v<T>, float, T>;
    const std::size_t count = out.size() / sizeof(T);
    const auto* values = reinterpret_cast<const T*>(parts.data());
    for (std::size_t i = 0; i < count; ++i) {
      Sum total = values[i];  // NOLINT(bugprone-signed-char-misuse)
      for (std::size_t rank = 1; rank < ranks; ++rank) {
        total = combine<Sum>(total, values[rank * count + i], op);
      }
      reinterpret_cast<T*>(out.data())[i] = op == ncclAvg ? Sum(total / ranks) : total;
    }
  });
}

/// Every collective is: senders give receivers a part each, which these reduce or lay side by side.
struct Pattern {
  int only_sender = -1;
  int only_receiver = -1;
  bool has_part_per_receiver = false;
  std::optional<ncclRedOp_t> op{};
};

struct Message {
  bool sends;
  int peer;
  const void* data;
  std::size_t bytes;
  ncclComm_t comm;
  cudaStream_t stream;
};

thread_local int group_depth = 0;
thread_local std::vector<Message> grouped;
/// Once a call is refused, its whole group fails and nothing of it is launched.
thread_local ncclResult_t group_error = ncclSuccess;

ncclResult_t collective(const char* name, const Pattern& pattern, const void* in, void* out,
                        std::size_t count, ncclDataType_t type, ncclComm_t comm,
                        cudaStream_t stream) {
  const Use use(comm);
  require(group_depth == 0, "a group is ended before the next collective");
  if (const int error = fake::injected(name)) return static_cast<ncclResult_t>(error);
  const std::size_t part = bytes_of(count, type);
  if (part == 0) return ncclSuccess;

  const auto is = [](int only, int rank) { return only < 0 || only == rank; };
  const bool sends = is(pattern.only_sender, comm->rank);
  const bool receives = is(pattern.only_receiver, comm->rank);
  const std::size_t landed = pattern.only_sender < 0 ? part * comm->size : part;
  const std::size_t in_bytes = sends ? part * (pattern.has_part_per_receiver ? comm->size : 1) : 0;
  const std::size_t out_bytes = !receives ? 0 : pattern.op ? part : landed;
  const auto from = reinterpret_cast<std::uintptr_t>(in);
  const auto to = reinterpret_cast<std::uintptr_t>(out);
  const std::size_t own = comm->rank * part;
  require(!sends || !receives || from + in_bytes <= to || to + out_bytes <= from ||
              from + (in_bytes > part ? own : 0) == to + (out_bytes > part ? own : 0),
          "buffers are apart, or exactly in place");

  // NCCL has a tree for small sums, and a ring for the rest.
  const bool is_tree = std::string_view(name) == "ncclAllReduce" && part < 1024;
  return fake::launch(comm, stream, {is_tree ? "tree" : "ring"}, [=] {
    std::byte* const source = fake::resolve(in, in_bytes);
    Bytes parts(receives ? landed : 0);
    std::vector<Move> moves;
    for (int peer = 0; peer < comm->size; ++peer) {
      if (sends && is(pattern.only_receiver, peer)) {
        moves.push_back(
            {true, peer, {source + (pattern.has_part_per_receiver ? peer * part : 0), part}});
      }
      if (receives && is(pattern.only_sender, peer)) {
        moves.push_back({false, peer, {parts.data() + (landed > part ? peer * part : 0), part}});
      }
    }
    if (!comm->fabric.transfer(moves)) return false;
    const std::span target(fake::resolve(out, out_bytes), out_bytes);
    if (receives && pattern.op) reduce(parts, target, type, *pattern.op);
    if (!pattern.op) std::ranges::copy(parts, target.begin());
    return true;
  });
}

ncclResult_t post(const char* name, const Message& message) {
  ncclGroupStart();
  const auto error = static_cast<ncclResult_t>(fake::injected(name));
  {
    const Use use(message.comm);
    require(message.peer >= 0 && message.peer < message.comm->size, "the peer exists");
    grouped.push_back(message);
  }
  if (error != ncclSuccess) group_error = error;
  const ncclResult_t ended = ncclGroupEnd();
  return error != ncclSuccess ? error : ended;
}

}  // namespace

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group_depth > 0, "a group is started before it is ended");
  if (--group_depth > 0 || grouped.empty()) return ncclSuccess;
  const std::vector<Message> messages = std::exchange(grouped, {});
  if (group_error != ncclSuccess) return std::exchange(group_error, ncclSuccess);
  ncclComm* const comm = messages.front().comm;
  const Use use(comm);
  int unanswered = 0;
  fake::Connections needed;
  for (const Message& message : messages) {
    (message.sends ? needed.to : needed.from).insert(message.peer);
    if (message.peer == comm->rank) unanswered += message.sends ? 1 : -1;
  }
  if (unanswered != 0) return ncclInvalidUsage;
  return fake::launch(comm, messages.front().stream, needed, [=] {
    std::vector<Move> moves;
    moves.reserve(messages.size());
    for (const Message& each : messages) {
      moves.push_back({each.sends, each.peer, {fake::resolve(each.data, each.bytes), each.bytes}});
    }
    return comm->fabric.transfer(moves);
  });
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return post(__func__, {true, peer, data, bytes_of(count, type), comm, stream});
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return post(__func__, {false, peer, data, bytes_of(count, type), comm, stream});
}

ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {.op = op}, in, out, count, type, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {.only_receiver = root, .op = op}, in, out, count, type, comm,
                    stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {.has_part_per_receiver = true, .op = op}, in, out, count, type, comm,
                    stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {.only_sender = root}, in, out, count, type, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {}, in, out, count, type, comm, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
