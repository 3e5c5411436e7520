// The names of the public enumerations, and the library's version.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/dtype_names.h"
#include "base/text.h"
#include "rankwise/error.h"
#include "rankwise/op.h"
#include "rankwise/runtime.h"

namespace rankwise {
namespace {

constexpr std::array<std::string_view, 8> kReduceOps = {"sum", "avg",  "prod", "min",
                                                        "max", "band", "bor",  "bxor"};

constexpr std::array<std::string_view, DType::Opaque> kDTypes = {
    "bool",   "int8",    "int16",    "int32",   "int64",   "uint8",     "uint16",    "uint32",
    "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};

constexpr auto kKinds = std::to_array<std::string_view>(
    {"barrier",        "broadcast",        "all_reduce",        "reduce",
     "all_gather",     "gather",           "scatter",           "reduce_scatter",
     "all_to_all",     "all_gather_v",     "all_to_all_v",      "gather_v",
     "scatter_v",      "broadcast_object", "all_gather_object", "gather_object",
     "scatter_object", "scatter",          "scatter_v",         "scan",
     "scan",           "all_reduce",       "broadcast",         "send",
     "recv",           "send_object",      "recv_object",       "recv_v",
     "probe"});
static_assert(kKinds.size() == static_cast<std::size_t>(OpKind::Probe) + 1);

template <std::size_t N>
std::string_view name_at(const std::array<std::string_view, N>& names, std::size_t index) {
  return index < N ? names[index] : "unknown";
}

}  // namespace

std::string_view version() { return RANKWISE_VERSION; }

std::string_view to_string(ReduceOp op) {
  return name_at(kReduceOps, static_cast<std::size_t>(op));
}

std::string_view to_string(OpKind kind) { return name_at(kKinds, static_cast<std::size_t>(kind)); }

ReduceOp parse_reduce_op(std::string_view name) {
  const auto* found = std::ranges::find(kReduceOps, name);
  if (found == kReduceOps.end()) found = std::ranges::find(kReduceOps, fold(name));
  if (found == kReduceOps.end()) {
    throw std::invalid_argument(
        fmt::format("unknown operator \"{}\"; use one of {}", name, fmt::join(kReduceOps, ", ")));
  }
  return static_cast<ReduceOp>(found - kReduceOps.begin());
}

DType DType::named(std::string_view name, std::size_t size) {
  if (size == 0 || size > std::numeric_limits<std::int32_t>::max()) {
    throw DTypeError(fmt::format("dtype {} has {} bytes; it needs 1 byte to 2 GiB", name, size));
  }
  const auto code = static_cast<Code>(std::ranges::find(kDTypes, name) - kDTypes.begin());
  if (code != Opaque && DType(code).size() == size) return code;
  const DType opaque(static_cast<std::uint32_t>(fingerprint(name)) | 1U << 31,
                     static_cast<std::uint32_t>(size));
  dtype_names::add(opaque, name);
  return opaque;
}

std::string DType::name() const {
  if (code() != Opaque) return std::string(kDTypes[id_]);
  if (id_ == Opaque) return fmt::format("opaque{}", size_);
  return dtype_names::find(*this).value_or(fmt::format("opaque{}#{:x}", size_, id_));
}

}  // namespace rankwise
