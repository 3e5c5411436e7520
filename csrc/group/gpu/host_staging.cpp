#include "group/gpu/host_staging.h"

#include <fmt/format.h>

namespace rankwise::group {

HostStaging::HostStaging(const Op& op, Gpu where, GroupContext& context)
    : context_(context),
      device_(gpu::device(where.device)),
      callers_(where.stream),
      callers_inbox_(op.inbox),
      op_{.kind = op.kind,
          .reduce_op = op.reduce_op,
          .peer = op.peer,
          .tag = op.tag,
          .row = op.row,
          .variant = op.variant,
          .ordered = op.ordered,
          .timeout = op.timeout} {
  using enum OpKind;
  const gpu::Device::Scope scope(device_);
  if (device_.is_capturing(callers_)) {
    throw std::invalid_argument(
        fmt::format("{}: a graph cannot capture a call that passes through host memory; use the "
                    "backend auto or nccl, with one rank for each GPU",
                    to_string(op.kind)));
  }
  ready_ = device_.mark(callers_);
  op_.staging = this;
  if (op.kind == AllGatherV || op.kind == AllToAllV) {
    op_.inbox = this;
    op_.output = op.output;  // It only describes the rows.
  }

  const bool is_root = op.peer == context.identity().rank;
  const bool reads = op.kind != Recv && op.kind != AllToAllV &&
                     (is_root || (op.kind != Broadcast && op.kind != Scatter));
  const bool writes = op.kind != Send && op.kind != AllGatherV && op.kind != AllToAllV &&
                      (is_root || (op.kind != Reduce && op.kind != Gather));
  if (reads) op_.input = stage_input(op.input);
  if (op.kind == AllToAllV) {
    for (const ConstBuffer& part : op.parts) parts_.push_back(stage_input(part));
    op_.parts = parts_;
  }
  if (!writes) return;
  const bool in_place =
      reads && op.input.data == op.output.data && op.input.count == op.output.count;
  void* const output = in_place ? const_cast<void*>(op_.input.data) : pin(op.output.bytes());
  op_.output = Buffer(output, op.output.count, op.output.dtype).with_shape(op.output.shape);
  // In place, a broadcast's source is only read.
  if (!in_place || op.kind != Broadcast) {
    uploads_.push_back({op.output.data, output, op.output.bytes()});
  }
}

void* HostStaging::pin(std::size_t bytes) { return pinned_.emplace_back(device_.pin(bytes)).get(); }

ConstBuffer HostStaging::stage_input(ConstBuffer input) {
  downloads_.push_back({pin(input.bytes()), input.data, input.bytes()});
  return ConstBuffer(downloads_.back().to, input.count, input.dtype).with_shape(input.shape);
}

void* HostStaging::allocate(int index, std::size_t bytes) {
  void* const room = callers_inbox_->allocate(index, bytes);
  const gpu::Device::Scope scope(device_);
  ready_ = device_.mark(callers_);  // The memory may be in use until the stream gets here.
  void* const destination = pin(bytes);
  uploads_.push_back({room, destination, bytes});
  return destination;
}

void HostStaging::perform(const std::vector<Copy>& copies) {
  if (copies.empty()) return;
  const gpu::Device::Scope scope(device_);
  Stall stall;
  const int me = context_.identity().rank;
  const auto delay = [&] {
    return Failure{Failure::Timeout,
                   fmt::format("{} for the work before it on its own GPU", to_string(op_.kind)),
                   context_.identity().to_global({me})};
  };
  spin_until([&] { return device_.passed(ready_); },
             [&] {
               context_.errors.check_wait();
               context_.stalls.check_timeout(stall, op_.timeout, delay);
             });
  const gpu::Owned stream = device_.make_stream();
  for (const auto& [to, from, bytes] : copies) device_.copy(to, from, bytes, stream.get());
  device_.synchronize(stream.get());
}

}  // namespace rankwise::group
