// Each of these functions describes its call as an Op, and leaves all checks of that to the group.

#include <array>
#include <bit>
#include <limits>

#include "c_api/boundary.h"

namespace rankwise::c_api {
namespace {

using enum OpKind;

constexpr std::size_t kFirstCallBytes = 112;
constexpr std::size_t kFirstMessageBytes = 32;

static_assert(RW_COMPLEX128 + 1 == DType::Opaque && RW_BXOR == static_cast<int>(ReduceOp::Bxor));

/// An opaque dtype is passed as its bits, which always have a size in their upper half.
rw_dtype c_dtype(DType dtype) {
  return dtype.code() != DType::Opaque ? rw_dtype{dtype.code()} : std::bit_cast<rw_dtype>(dtype);
}

DType cpp_dtype(rw_dtype dtype) {
  if (dtype < DType::Opaque) return static_cast<DType::Code>(dtype);
  const auto opaque = std::bit_cast<DType>(dtype);
  if (opaque.size() > 0 && opaque.code() == DType::Opaque) return opaque;
  throw std::invalid_argument(fmt::format("{} is not an rw_dtype", dtype));
}

/// A value that is no operator stays one that the group refuses.
ReduceOp cpp_op(rw_op op) { return static_cast<ReduceOp>(std::min<unsigned>(op, RW_BXOR + 1)); }

ConstBuffer reads(const void* data, std::size_t count) { return {data, count, DType::UInt8}; }
Buffer writes(void* data, std::size_t count) { return {data, count, DType::UInt8}; }

/// The elements in a part for each rank, or more than the group accepts.
std::size_t for_all(const rw_group* group, std::size_t count) {
  std::size_t total = 0;
  const bool overflows = __builtin_mul_overflow(count, std::max(rw_size(group), 1), &total);
  return overflows ? std::numeric_limits<std::size_t>::max() : total;
}

/// Runs `describe`, which completes the Ops. If that fails, the ranks that expect them are told.
template <class Describe>
void describe_or_refuse(const Group& group, std::span<const Op> ops, Describe describe) {
  try {
    describe();
  } catch (const std::invalid_argument& error) {
    const bool is_collective = ops.size() == 1 && ops.front().kind < Send;
    is_collective ? group.refuse(error.what()) : group.refuse(ops, error.what());
    throw;
  }
}

/// The parts of an uneven call that sends a different one to each rank.
struct PartList {
  const void* const* data = nullptr;
  const std::size_t* counts = nullptr;
};

void run_or_start(const Group& group, const Op& op, int* sender, rw_work** work) {
  if (work != nullptr) {
    *work = new rw_work{group.start(op)};
    return;
  }
  const int from = group.run(op);
  if (sender != nullptr) *sender = from >= 0 ? from : RW_NO_PEER;
}

/// Gives the buffers of `op` their dtype, and makes the call.
rw_status submit(rw_group* handle, Op op, rw_dtype dtype, rw_work** work, rw_parts* into = nullptr,
                 int* sender = nullptr, PartList list = {}) {
  return status_of([&] {
    if (work != nullptr) *work = nullptr;
    const Group& group = from_c(handle);
    describe_or_refuse(group, {&op, 1},
                       [&] { op.input.dtype = op.output.dtype = cpp_dtype(dtype); });
    if (into != nullptr) into->reset();
    op.inbox = into;
    if (list.data == nullptr || list.counts == nullptr)
      return run_or_start(group, op, sender, work);

    const auto parts = std::make_shared<std::vector<ConstBuffer>>();
    for (int rank = 0; rank < group.size(); ++rank) {
      parts->emplace_back(list.data[rank], list.counts[rank], op.input.dtype);
    }
    op.parts = *parts;
    run_or_start(group, op, sender, work);
    if (work != nullptr) (*work)->work.add_done_callback([parts] {});
  });
}

/// Sets the fields that say which ranks expect the call. They come first, so that a refusal can
/// reach those ranks.
rw_call read_address(const rw_call* given, Op& op) {
  constexpr std::array kKinds{Barrier,       Broadcast, AllReduce,     Reduce,   AllGather,
                              Gather,        Scatter,   ReduceScatter, AllToAll, Scan,
                              ExclusiveScan, Send,      Recv};
  const rw_call call =
      read_struct<rw_call>(required(given, "call"), RW_CALL_INIT, kFirstCallBytes, "RW_CALL_INIT");
  const auto kind = static_cast<unsigned>(call.kind);
  if (kind >= kKinds.size()) throw std::invalid_argument(fmt::format("{} is not an rw_kind", kind));
  op = {.kind = kKinds[kind], .reduce_op = cpp_op(call.op), .peer = call.peer, .tag = call.tag};
  return call;
}

void read_call(const rw_call* given, Op& op) {
  const rw_call call = read_address(given, op);
  op.timeout = Seconds(call.timeout);
  const auto placed = [&](auto buffer, const std::int64_t* shape, int ndim) {
    if (ndim > 0) buffer.shape = {&required(shape, "a shape"), static_cast<std::size_t>(ndim)};
    const bool is_used = buffer.data != nullptr || call.input == call.output;
    return is_used && call.device >= 0 ? buffer.on_gpu(call.device, call.stream) : buffer;
  };
  const DType dtype = cpp_dtype(call.dtype);
  op.input =
      placed(ConstBuffer(call.input, call.input_count, dtype), call.input_shape, call.input_ndim);
  op.output =
      placed(Buffer(call.output, call.output_count, dtype), call.output_shape, call.output_ndim);
}

}  // namespace
}  // namespace rankwise::c_api

using rankwise::Op;
using rankwise::OpKind;
using namespace rankwise::c_api;  // NOLINT(google-build-using-namespace)

rw_status rw_dtype_named(const char* name, size_t size, rw_dtype* dtype) {
  return status_of([&] {
    required(dtype, "dtype") = c_dtype(rankwise::DType::named(&required(name, "name"), size));
  });
}

rw_status rw_barrier(rw_group* group, rw_work** work) {
  return submit(group, Op::barrier(), RW_UINT8, work);
}

rw_status rw_broadcast(rw_group* group, void* x, size_t count, rw_dtype dtype, int src,
                       rw_work** work) {
  return submit(group, Op::broadcast(writes(x, count), src), dtype, work);
}

rw_status rw_all_reduce(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype,
                        rw_op op, rw_work** work) {
  return submit(group, Op::all_reduce(reads(x, count), writes(out, count), cpp_op(op)), dtype,
                work);
}

rw_status rw_reduce(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype,
                    rw_op op, int dst, rw_work** work) {
  return submit(group, Op::reduce(reads(x, count), writes(out, count), dst, cpp_op(op)), dtype,
                work);
}

rw_status rw_all_gather(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype,
                        rw_work** work) {
  return submit(group, Op::all_gather(reads(x, count), writes(out, for_all(group, count))), dtype,
                work);
}

rw_status rw_gather(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype,
                    int dst, rw_work** work) {
  return submit(group, Op::gather(reads(x, count), writes(out, for_all(group, count)), dst), dtype,
                work);
}

rw_status rw_scatter(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype,
                     int src, rw_work** work) {
  return submit(group, Op::scatter(reads(x, for_all(group, count)), writes(out, count), src), dtype,
                work);
}

rw_status rw_reduce_scatter(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype,
                            rw_op op, rw_work** work) {
  const auto whole = reads(x, for_all(group, count));
  return submit(group, Op::reduce_scatter(whole, writes(out, count), cpp_op(op)), dtype, work);
}

rw_status rw_all_to_all(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype,
                        rw_work** work) {
  const size_t total = for_all(group, count);
  return submit(group, Op::all_to_all(reads(x, total), writes(out, total)), dtype, work);
}

rw_status rw_scan(rw_group* group, const void* x, void* out, size_t count, rw_dtype dtype, rw_op op,
                  int exclusive, rw_work** work) {
  return submit(group, Op::scan(reads(x, count), writes(out, count), cpp_op(op), exclusive != 0),
                dtype, work);
}

rw_status rw_all_gather_v(rw_group* group, const void* x, size_t count, rw_dtype dtype,
                          rw_parts* into, rw_work** work) {
  return submit(group, {.kind = OpKind::AllGatherV, .input = reads(x, count)}, dtype, work, into);
}

rw_status rw_gather_v(rw_group* group, const void* x, size_t count, rw_dtype dtype, int dst,
                      rw_parts* into, rw_work** work) {
  const Op op{.kind = OpKind::GatherV, .input = reads(x, count), .peer = dst};
  return submit(group, op, dtype, work, into);
}

rw_status rw_scatter_v(rw_group* group, const void* const* xs, const size_t* counts, rw_dtype dtype,
                       int src, rw_parts* into, rw_work** work) {
  const PartList list = rw_rank(group) == src ? PartList{xs, counts} : PartList{};
  return submit(group, {.kind = OpKind::ScatterV, .peer = src}, dtype, work, into, nullptr, list);
}

rw_status rw_all_to_all_v(rw_group* group, const void* const* xs, const size_t* counts,
                          rw_dtype dtype, rw_parts* into, rw_work** work) {
  return submit(group, {.kind = OpKind::AllToAllV}, dtype, work, into, nullptr, {xs, counts});
}

rw_status rw_broadcast_object(rw_group* group, const void* object, size_t bytes, int src,
                              rw_parts* into, rw_work** work) {
  const auto sent = reads(object, rw_rank(group) == src ? bytes : 0);
  return submit(group, {.kind = OpKind::BroadcastObject, .input = sent, .peer = src}, RW_UINT8,
                work, into);
}

rw_status rw_all_gather_object(rw_group* group, const void* object, size_t bytes, rw_parts* into,
                               rw_work** work) {
  const Op op{.kind = OpKind::AllGatherObject, .input = reads(object, bytes)};
  return submit(group, op, RW_UINT8, work, into);
}

rw_status rw_gather_object(rw_group* group, const void* object, size_t bytes, int dst,
                           rw_parts* into, rw_work** work) {
  const Op op{.kind = OpKind::GatherObject, .input = reads(object, bytes), .peer = dst};
  return submit(group, op, RW_UINT8, work, into);
}

rw_status rw_scatter_object(rw_group* group, const void* const* objects, const size_t* bytes,
                            int src, rw_parts* into, rw_work** work) {
  const PartList list = rw_rank(group) == src ? PartList{objects, bytes} : PartList{};
  return submit(group, {.kind = OpKind::ScatterObject, .peer = src}, RW_UINT8, work, into, nullptr,
                list);
}

rw_status rw_send(rw_group* group, const void* x, size_t count, rw_dtype dtype, int dst,
                  int64_t tag, rw_work** work) {
  return submit(group, Op::send(reads(x, count), dst, tag), dtype, work);
}

rw_status rw_recv(rw_group* group, void* x, size_t count, rw_dtype dtype, int src, int64_t tag,
                  int* sender, rw_work** work) {
  return submit(group, Op::recv(writes(x, count), src, tag), dtype, work, nullptr, sender);
}

rw_status rw_recv_v(rw_group* group, rw_dtype dtype, int src, int64_t tag, rw_parts* into,
                    int* sender, rw_work** work) {
  return submit(group, {.kind = OpKind::RecvV, .peer = src, .tag = tag}, dtype, work, into, sender);
}

rw_status rw_send_object(rw_group* group, const void* object, size_t bytes, int dst, int64_t tag,
                         rw_work** work) {
  const Op op{.kind = OpKind::SendObject, .input = reads(object, bytes), .peer = dst, .tag = tag};
  return submit(group, op, RW_UINT8, work);
}

rw_status rw_recv_object(rw_group* group, int src, int64_t tag, rw_parts* into, int* sender,
                         rw_work** work) {
  const Op op{.kind = OpKind::RecvObject, .peer = src, .tag = tag};
  return submit(group, op, RW_UINT8, work, into, sender);
}

rw_status rw_sendrecv(rw_group* group, const void* x, size_t count, int dst, void* out,
                      size_t out_count, int src, rw_dtype dtype, int64_t tag, int* sender) {
  rw_call send = RW_CALL_INIT;
  send.dtype = dtype;
  send.tag = tag;
  rw_call receive = send;
  send.kind = RW_SEND;
  send.input = x;
  send.input_count = count;
  send.peer = dst;
  receive.kind = RW_RECV;
  receive.output = out;
  receive.output_count = out_count;
  receive.peer = src;
  return rw_run_sendrecv(group, dst != RW_NO_PEER ? &send : nullptr,
                         src != RW_NO_PEER ? &receive : nullptr, sender);
}

rw_status rw_probe(rw_group* group, int src, int64_t tag, int wait, rw_message* message) {
  return status_of([&] {
    const size_t size =
        common_size(required(message, "message"), kFirstMessageBytes, "RW_MESSAGE_INIT");
    const rankwise::Group& probed = rankwise::from_c(group);
    const auto found = wait != 0 ? probed.probe(src, tag) : probed.try_probe(src, tag);
    rw_message result{size, 0, 0, RW_NO_PEER, 0};
    if (found)
      result = {size, found->count, c_dtype(found->dtype), found->source, found->is_object ? 1 : 0};
    std::memcpy(message, &result, size);
  });
}

rw_status rw_run(rw_group* group, const rw_call* call, int* sender, rw_work** work) {
  return status_of([&] {
    if (work != nullptr) *work = nullptr;
    Op op;
    describe_or_refuse(rankwise::from_c(group), {&op, 1}, [&] { read_call(call, op); });
    run_or_start(rankwise::from_c(group), op, sender, work);
  });
}

rw_status rw_run_sendrecv(rw_group* group, const rw_call* send, const rw_call* receive,
                          int* sender) {
  return status_of([&] {
    std::array<Op, 2> ops;
    describe_or_refuse(rankwise::from_c(group), ops, [&] {
      if (receive != nullptr) read_address(receive, ops[1]);
      if (send != nullptr) read_call(send, ops[0]);
      if (receive != nullptr) read_call(receive, ops[1]);
    });
    const int from = rankwise::from_c(group).sendrecv(send != nullptr ? ops.data() : nullptr,
                                                      receive != nullptr ? &ops[1] : nullptr);
    if (sender != nullptr) *sender = from >= 0 ? from : RW_NO_PEER;
  });
}
