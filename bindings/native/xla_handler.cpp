// What XLA calls for each primitive of rankwise.jax. It runs on any thread, without Python, and
// reaches the library through the C interface.

#include <rankwise/group.h>
#include <rankwise/rankwise_c.h>

#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <numeric>

#include "bind.h"
#include "xla_abi.h"

namespace rankwise::python {
namespace {

/// The attribute "call", as _jax/primitive.py fills it. The other attribute is "dtype", a name.
struct XlaCall {
  std::int64_t group;  ///< Its number in the XlaGroups.
  std::int64_t kind;   ///< An rw_kind, in which RW_SEND stands for sendrecv.
  std::int64_t op;
  std::int64_t peer;
  std::int64_t source;  ///< The other peer of a sendrecv.
  std::int64_t tag;
  std::int64_t element_bytes;
};

/// Compiled programs hold numbers and no addresses, so one that outlives its group gets an error.
class XlaGroups {
 public:
  static XlaGroups& instance() {
    static auto* const groups = new XlaGroups;  // XLA's threads may outlast static objects.
    return *groups;
  }

  int add(const Group& group) {
    const std::lock_guard lock(mutex_);
    by_number_[++last_] = {to_c(group), rw_group_free};
    return last_;
  }

  std::shared_ptr<rw_group> find(std::int64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = by_number_.find(number);
    return found != by_number_.end() ? found->second : nullptr;
  }

  void remove(int number) {
    const auto kept = find(number);  // Closing the group may wait, so the lock is released first.
    const std::lock_guard lock(mutex_);
    by_number_.erase(number);
  }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, std::shared_ptr<rw_group>> by_number_;
  int last_ = 0;
};

std::size_t count_of(const xla::Buffer& buffer) {
  return std::accumulate(buffer.shape, buffer.shape + buffer.ndim, std::size_t{1},
                         std::multiplies());
}

/// The operands are the input, for sendrecv the stand-in for its result, and a token. The results
/// are the output and a token.
rw_status run_xla_call(rw_group* group, const XlaCall& given, const xla::CallFrame& frame) {
  const auto* const dtype = static_cast<const xla::Text*>(frame.attributes.values[1]);
  const xla::Buffer& input = *frame.arguments.items[0];
  const xla::Buffer& output = *frame.results.items[0];
  rw_call call = RW_CALL_INIT;
  const std::string name(dtype->data, dtype->size);
  if (const rw_status status = rw_dtype_named(name.c_str(), given.element_bytes, &call.dtype)) {
    return status;
  }
  call.kind = static_cast<rw_kind>(given.kind);
  call.op = static_cast<rw_op>(given.op);
  call.peer = static_cast<int>(given.peer);
  call.tag = given.tag;
  call.input = input.data;
  call.input_count = count_of(input);
  call.input_shape = input.shape;
  call.input_ndim = static_cast<int>(input.ndim);
  call.output = output.data;
  call.output_count = count_of(output);
  call.output_shape = output.shape;
  call.output_ndim = static_cast<int>(output.ndim);

  const std::size_t bytes = call.output_count * given.element_bytes;
  if (call.kind != RW_SEND) {
    const bool has_one_receiver = call.kind == RW_REDUCE || call.kind == RW_GATHER;
    if (has_one_receiver && call.peer != rw_rank(group) && bytes > 0)
      std::memset(output.data, 0, bytes);
    return rw_run(group, &call, nullptr, nullptr);
  }
  rw_call receive = call;
  receive.kind = RW_RECV;
  receive.peer = static_cast<int>(given.source);
  if (receive.peer == RW_NO_PEER && bytes > 0) {
    std::memcpy(output.data, frame.arguments.items[1]->data, bytes);
  }
  return rw_run_sendrecv(group, call.peer != RW_NO_PEER ? &call : nullptr,
                         receive.peer != RW_NO_PEER ? &receive : nullptr, nullptr);
}

xla::Error* xla_error(const xla::CallFrame& frame, const std::string& message) {
  const std::string text = "rankwise: " + message;
  xla::ErrorRequest request{{sizeof request, nullptr}, text.c_str(), xla::kAborted};
  return frame.api->create_error(&request);
}

xla::Error* handle_xla_call(xla::CallFrame* frame) {
  if (xla::Extension* extension = frame->header.extensions;
      extension != nullptr && extension->type == xla::kMetadataExtension) {
    xla::Metadata& metadata = *reinterpret_cast<xla::MetadataRequest*>(extension)->metadata;
    metadata.version = {{sizeof(xla::Version), nullptr}, xla::kMajorVersion, xla::kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  XlaCall call{};
  std::memcpy(&call, static_cast<const xla::Array*>(frame->attributes.values[0])->data,
              sizeof call);
  const auto group = XlaGroups::instance().find(call.group);
  if (!group) return xla_error(*frame, "the group for which this function was compiled is gone");
  return run_xla_call(group.get(), call, *frame) == RW_OK ? nullptr
                                                          : xla_error(*frame, rw_error_message());
}

}  // namespace

void bind_xla(py::module_& module) {
  module.def("xla_handler", [] { return py::capsule(reinterpret_cast<void*>(handle_xla_call)); });
  module.def("add_xla_group", [](const Group& group) { return XlaGroups::instance().add(group); });
  module.def(
      "remove_xla_group", [](int number) { XlaGroups::instance().remove(number); }, Unlocked());
}

}  // namespace rankwise::python
